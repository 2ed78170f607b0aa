"""Finding the layer that a kernel belongs to. Linen knows its layers only during a call."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import linen as nn
from flax.core import Scope, unfreeze

from jaxnorm._backends.spec import Shape
from jaxnorm._modules.bridges import is_bridge

# Part of jit's cache key. Without it, a layer inside a cached `nn.jit` would never be seen.
_search = jax.make_user_context(None)


class Owner(NamedTuple):
    layer: nn.Module
    path: str  # of its kernel, with a leading slash
    shape: Shape


def find_owners(model: nn.Module, args: Any, kwargs: Any) -> list[Owner]:
    """The layers with a kernel that a call of the bound `model` uses. It computes nothing."""
    owners = []

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        result, layer = method(*args, **kwargs), context.module
        if layer.scope is not None and not is_bridge(layer):
            kernel = nn.unbox(layer.get_variable("params", "kernel"))
            if hasattr(kernel, "shape"):
                owners.append(Owner(layer, "/".join(("", *layer.path, "kernel")), kernel.shape))
        return result

    def call_a_copy() -> None:
        copy, variables = model.unbind()
        # It keeps its path, for the sake of whoever else is watching the call.
        scope = Scope(
            unfreeze(dict(variables)),
            {"params": jax.random.key(0)},
            mutable=True,
            path=model.path,
            flags={"initializing": model.is_initializing()},
        )
        copy.clone(parent=scope)(*args, **kwargs)

    with _search(object()), nn.intercept_methods(intercept):
        jax.eval_shape(call_a_copy)
    return owners


def candidates(owners: list[Owner], path: str, shape: Shape) -> list[nn.Module]:
    """The layers that may own a kernel, of whose path Flax's transforms show only the end."""
    named = [owner for owner in owners if owner.path.endswith(f"/{path}")]
    fitting = [owner for owner in named if owner.shape == shape]  # a stacked kernel fits none
    return [owner.layer for owner in fitting or named]
