"""Optimizer labels for an NNX model."""

from functools import partial
from typing import Any

from flax import nnx

from jaxnorm._modules.bridges import Path
from jaxnorm._modules.labels import LINEN_NORMS, NORM_LABELS, OTHER, NormSearch, refuse_unseen
from jaxnorm.nnx._graph import members, owners, surround

_NORMS = (nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)


def visit(search: NormSearch, root: Path, model: Any) -> Any:
    """Notes the norms of an NNX model. Returns a copy whose bridges report to `search.trace`."""
    model = nnx.clone(model, variables=False, graph=True)
    for path, layer in list(nnx.iter_modules(model, graph=True)):
        if isinstance(layer, _NORMS):
            search.paths.add((*root, *path))
        elif isinstance(layer, nnx.bridge.ToNNX):
            surround(layer, partial(search.call_at, (*root, *path)))
            if isinstance(layer.to_nnx__module, LINEN_NORMS):
                search.paths.add((*root, *path))
    return model


def param_labels(
    model: nnx.Module, *args: Any, wrt: Any = nnx.Param, **call_kwargs: Any
) -> nnx.State:
    """Labels each parameter `"norm_scale"`, `"norm_bias"` or `"other"`, for `optax.partition`.

    The type of its layer decides, not a parameter's path or rank. Flax's own norm layers count.

    Args:
        model: The model.
        *args: The arguments of a call. They are needed only for norms deep inside a linen model
            that `nnx.bridge.ToNNX` wraps, which are found by tracing that call.
        wrt: The filter that `nnx.Optimizer` is given.
        **call_kwargs: The keyword arguments of that call.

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
    search = NormSearch(visit)

    def call() -> None:
        visit(search, (), nnx.clone(model, graph=True))(*args, **call_kwargs)

    if args or call_kwargs:
        search.trace(call)
    else:
        visit(search, (), model)
    bridged = {
        (*root, *path): members(owner)
        for root, bridge in nnx.iter_modules(model, graph=True)
        if isinstance(bridge, nnx.bridge.ToNNX)
        for path, owner in owners(bridge).items()
    }
    refuse_unseen(
        {path: names for path, names in bridged.items() if path not in search.seen | search.paths},
        "Pass the arguments of a call that uses them, as in param_labels(model, x).",
    )
    # By identity, since a shared parameter is listed under only one of its paths.
    labels = {
        id(members(owner)[name]): label
        for path, owner in owners(model).items()
        if path in search.paths
        for name, label in NORM_LABELS.items()
        if name in members(owner)
    }
    return nnx.map_state(lambda _, variable: labels.get(id(variable), OTHER), nnx.state(model, wrt))
