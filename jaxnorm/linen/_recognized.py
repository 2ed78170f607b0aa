"""The adapter for the hand-written linen norms that `audit` recognizes."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from jaxnorm._modules.audit.recognition import run_as_norm


def run_recognized(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Stands for `run_in_place_of` among adapters. Only `patch` knows the method to give that."""
    return run_in_place_of(None, layer, *args, **kwargs)


def unbound(layer: nn.Module) -> tuple[nn.Module, Any, list[str]]:
    """A copy of a bound layer, its variables, and the names of its random streams."""
    assert layer.scope is not None
    variables = {name: tree for name, tree in layer.variables.items() if tree}
    return layer.copy(parent=None, name=layer.name), variables, list(layer.scope.rngs)


def keys_for(streams: list[str]) -> dict[str, jax.Array]:
    return {name: jax.random.key(0) for name in streams}


def run_in_place_of(
    method: Callable[..., Any] | None, layer: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """One of our norms, if that is what `method` computes in this call, and otherwise `method`."""
    y = None
    if not layer.is_initializing():  # then the layer must run, to create its parameters
        twin, variables, streams = unbound(layer)

        def alone(variables: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
            results: list[Any] = []

            # The model's own interceptors have run already, so their part is left out.
            def innermost(proceed: Any, their_args: Any, their_kwargs: Any, context: Any) -> Any:
                if results or context.method_name != "__call__":
                    return proceed(*their_args, **their_kwargs)
                results.append(None)
                results[0] = proceed(*args, **kwargs)
                return results[0]

            with nn.intercept_methods(innermost):
                options: Any = {"mutable": True, "rngs": keys_for(streams)}
                _, after = twin.apply(variables, method=lambda m: m(*args, **kwargs), **options)
            return results[0], after

        y = run_as_norm(alone, variables, args, kwargs)
    if y is not None:
        return y
    return layer(*args, **kwargs) if method is None else method(layer, *args, **kwargs)
