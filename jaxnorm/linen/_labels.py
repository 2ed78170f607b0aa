"""Optimizer labels for a linen model."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import linen as nn

from jaxnorm._modules.bridges import Path
from jaxnorm._modules.labels import NORM_LABELS, OTHER, NormSearch, refuse_unseen
from jaxnorm.linen._bridge import visit_nnx


def param_labels(
    model: nn.Module, variables: Mapping[str, Any], /, *args: Any, **call_kwargs: Any
) -> Any:
    """Labels each parameter `"norm_scale"`, `"norm_bias"` or `"other"`, for `optax.partition`.

    The type of its layer decides, not a parameter's path or rank. Flax's own norm layers count,
    and so do NNX's inside a bridge.
    Linen knows its layers only during a call, so this traces `model.init`, computing nothing.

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
    search = NormSearch(visit_nnx)
    made = search.trace(lambda: model.init(rngs, *args, **call_kwargs).get("params", {}))
    params = variables.get("params", variables)
    traced = _names_by_layer(made)
    refuse_unseen(
        {path: names for path, names in _names_by_layer(params).items() if path not in traced},
        "Pass the arguments of a call that uses every layer, such as train=True.",
    )

    def label(keys: tuple[Any, ...], _: Any) -> str:
        path, name = _split(keys)
        return NORM_LABELS.get(name, OTHER) if path in search.paths else OTHER

    return jax.tree.map_with_path(label, params)


def _split(keys: tuple[Any, ...]) -> tuple[Path, Any]:
    """The path of a parameter's layer, and its own name."""
    *path, name = (key.key for key in keys if isinstance(key, jax.tree_util.DictKey))
    return tuple(path), name


def _names_by_layer(params: Any) -> dict[Path, set[Any]]:
    layers: dict[Path, set[Any]] = {}
    for keys, _ in jax.tree.leaves_with_path(params):
        path, name = _split(keys)
        layers.setdefault(path, set()).add(name)
    return layers
