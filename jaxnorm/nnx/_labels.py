"""Optimizer labels for an NNX model."""

from typing import Any

from flax import nnx

from jaxnorm._modules.labels import NORM_LABELS, OTHER

_NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)


def param_labels(model: nnx.Module, *, wrt: Any = nnx.Param) -> nnx.State:
    """Labels each parameter `"norm_scale"`, `"norm_bias"` or `"other"`, for `optax.partition`.

    The type of its layer decides, not a parameter's path or rank. Flax's own norm layers count.

    Args:
        model: The model.
        wrt: The filter that `nnx.Optimizer` is given.

    Returns:
        `nnx.state(model, wrt)`, with a string in place of each variable.

    Example:
        ```python
        from flax import nnx
        from jaxnorm.nnx import RMSNorm, param_labels

        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), RMSNorm(4, rngs=rngs))
        assert param_labels(model)["layers"][1]["scale"] == "norm_scale"
        ```
    """
    # By identity, since a shared parameter is listed under only one of its paths.
    labels = {
        id(getattr(layer, name)): label
        for _, layer in nnx.iter_modules(model, graph=True)
        if isinstance(layer, _NORMS)
        for name, label in NORM_LABELS.items()
        if hasattr(layer, name)
    }
    return nnx.map_state(lambda _, variable: labels.get(id(variable), OTHER), nnx.state(model, wrt))
