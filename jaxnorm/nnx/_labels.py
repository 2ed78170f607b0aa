"""Optimizer labels for an NNX model."""

from typing import Any

import jax
from flax import linen as nn
from flax import nnx

from jaxnorm._audit.roles import BIAS, OTHER, SCALE
from jaxnorm._models.entry import labels_of
from jaxnorm._modules.labels import UNUSED, refuse_unseen
from jaxnorm.nnx._graph import members, owners

_NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)
_LINEN_NORMS = (nn.BatchNorm, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.InstanceNorm)
_PASS_INPUTS = "Pass the arguments of a call that uses them, as in param_labels(model, x)."


def param_labels(
    model: nnx.Module, *args: Any, wrt: Any = nnx.Param, **call_kwargs: Any
) -> nnx.State:
    """Labels each parameter `"norm_scale"`, `"norm_bias"` or `"other"`, for `optax.partition`.

    With the arguments of a call, what a parameter does in that call decides, as in
    `jaxnorm.param_labels`. For a layer that is not called, its type does: Flax's norms and
    jaxnorm's count, but no hand-written ones.

    Args:
        model: The model.
        *args: The arguments of a call, which is only traced.
        wrt: The filter that `nnx.Optimizer` is given.
        **call_kwargs: The keyword arguments of that call.

    Returns:
        `nnx.state(model, wrt)`, with a string in place of each variable.

    Raises:
        ValueError: If there are no arguments, and the model has no norm of a known type.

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
        id(members(layer)[name]): label
        for layer in filter(_is_norm, owners(model).values())
        for name, label in (("scale", SCALE), ("bias", BIAS))
        if name in members(layer)
    }
    has_inputs = bool(args or call_kwargs)
    if has_inputs:
        labels |= _traced_labels(model, args, call_kwargs)
    unseen = {
        (*root, *path): members(owner)
        for root, bridge in nnx.iter_modules(model, graph=True)
        if isinstance(bridge, nnx.bridge.ToNNX)
        for path, owner in owners(bridge).items()
        if labels.keys().isdisjoint(map(id, members(owner).values()))
    }
    refuse_unseen(unseen, _PASS_INPUTS)
    if not has_inputs and not any(map(_is_norm, owners(model).values())):
        raise ValueError(
            f"param_labels: {type(model).__name__} has no norm layer of Flax's or of jaxnorm's, "
            f"and hand-written norms show only in a call. {_PASS_INPUTS}"
        )
    return nnx.map_state(lambda _, variable: labels.get(id(variable), OTHER), nnx.state(model, wrt))


def _is_norm(layer: Any) -> bool:
    if isinstance(layer, nnx.bridge.ToNNX):
        return isinstance(layer.to_nnx__module, _LINEN_NORMS)
    return isinstance(layer, _NORMS)


def _traced_labels(model: nnx.Module, args: Any, kwargs: Any) -> dict[int, str]:
    """Of the parameters that the call uses, by the identity of their variables."""
    params, labels = nnx.state(model, nnx.Param), labels_of(model, args, kwargs, UNUSED)
    pairs = zip(nnx.to_flat_state(params), nnx.to_flat_state(labels), strict=True)
    found = {id(variable): jax.tree.leaves(label) for (_, variable), (_, label) in pairs}
    return {key: leaves[0] for key, leaves in found.items() if leaves and leaves[0] != UNUSED}
