"""Optimizer labels for a linen model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
from flax import linen as nn

from jaxnorm._audit.roles import OTHER
from jaxnorm._models.entry import labels_of
from jaxnorm._modules.bridges import Path
from jaxnorm._modules.labels import UNUSED, refuse_unseen


def param_labels(
    model: nn.Module, variables: Mapping[str, Any], /, *args: Any, **call_kwargs: Any
) -> Any:
    """Labels each parameter `"norm_scale"`, `"norm_bias"` or `"other"`, for `optax.partition`.

    It is `jaxnorm.param_labels` for the arguments of `model.init`. What a parameter does decides,
    so hand-written norms count too. It only traces, and computes nothing.

    Args:
        model: The model.
        variables: Its variables, or just their `"params"`.
        *args: The arguments that `model.init` takes after the key.
        **call_kwargs: Its keyword arguments, and `rngs` if it needs more than one key.

    Returns:
        A tree of strings with the structure of the parameters.

    Example:
        ```python
        import jax, jax.numpy as jnp
        from flax import linen as nn
        from jaxnorm.linen import RMSNorm, param_labels

        model, x = nn.Sequential([nn.Dense(4), RMSNorm()]), jnp.ones((2, 3))
        labels = param_labels(model, model.init(jax.random.key(0), x), x)
        assert labels["layers_1"] == {"scale": "norm_scale"}
        ```
    """
    rngs = call_kwargs.pop("rngs", jax.random.key(0))
    made = jax.eval_shape(lambda: model.init(rngs, *args, **call_kwargs))
    # Under `init`, a `ToLinen` ignores its variables. Under `apply`, an `axis_name` must be bound.
    try:
        labels = _labels(partial(model.apply, rngs=rngs), made, args, call_kwargs)
    except (NameError, ValueError):
        labels = _labels(partial(_as_in_init, model, rngs), made, args, call_kwargs)
    known = {_path(keys): label for keys, label in jax.tree.leaves_with_path(labels)}
    params = variables.get("params", variables)
    names: dict[Path, set[Any]] = {}
    for keys, _ in jax.tree.leaves_with_path(params):
        names.setdefault(_path(keys)[:-1], set()).add(_path(keys)[-1])
    called = {path[:-1] for path, label in known.items() if label != UNUSED}
    refuse_unseen(
        {layer: own for layer, own in names.items() if layer not in called},
        "Pass the arguments of a call that uses every layer, such as train=True.",
    )
    used = {path: label for path, label in known.items() if label != UNUSED}
    return jax.tree.map_with_path(lambda keys, _: used.get(_path(keys), OTHER), params)


def _labels(apply: Callable[..., Any], variables: Any, args: Any, kwargs: Any) -> Any:
    def call(params: Any, variables: Any) -> Any:
        return apply({**variables, "params": params}, *args, **kwargs | {"mutable": True})

    return labels_of(call, (variables.get("params", {}), variables), {}, UNUSED)


def _as_in_init(
    model: nn.Module, rngs: Any, variables: Any, *args: Any, method: Any = "__call__", **kwargs: Any
) -> Any:
    """Like `apply`, but the layers take the call for their first."""

    def call(bound: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for collection, tree in variables.items():
            for name, value in tree.items():
                bound.put_variable(collection, name, value)
        function = getattr(type(bound), method) if isinstance(method, str) else method
        return getattr(function, "__func__", function)(bound, *args, **kwargs)

    return model.init_with_output(rngs, *args, method=call, **kwargs)


def _path(keys: tuple[Any, ...]) -> Path:
    """Without the key of a box, such as `nn.Partitioned`."""
    return tuple(key.key for key in keys if isinstance(key, jax.tree_util.DictKey))
