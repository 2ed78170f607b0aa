"""`patch` for NNX: a copy of the model in which each norm has changed class."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import jax
from flax import nnx

from jaxnorm._modules.batch import FINETUNED, STEPS
from jaxnorm._modules.patching import (
    Adapter,
    Adapters,
    can_serve,
    check_adapters,
    check_model,
    closest,
    warn_of_nothing,
)
from jaxnorm._modules.subclasses import added_options
from jaxnorm._pickles import run_recognized
from jaxnorm.linen._patched import patched as patch_linen
from jaxnorm.nnx._batch import BatchNorm
from jaxnorm.nnx._stateless import GroupNorm, InstanceNorm, LayerNorm, RMSNorm

Model = TypeVar("Model", bound=nnx.Module)

_OURS: dict[type, type] = {
    nnx.BatchNorm: BatchNorm,
    nnx.GroupNorm: GroupNorm,
    nnx.InstanceNorm: InstanceNorm,
    nnx.LayerNorm: LayerNorm,
    nnx.RMSNorm: RMSNorm,
}

# The variables that our class would read if they were there, and that Flax's does not have.
_READ_IF_PRESENT: dict[type, tuple[str, ...]] = {
    nnx.BatchNorm: (STEPS, FINETUNED),
    nnx.GroupNorm: ("mean", "var"),
    nnx.InstanceNorm: ("mean", "var"),
    nnx.LayerNorm: ("mean", "var"),
    nnx.RMSNorm: ("mean", "var", "bias"),
}

ORIGIN = "_jaxnorm_origin"  # on a class made here: the class that it came from


def patch(model: Model, *, adapters: Mapping[Any, Adapter] | None = None) -> Model:
    """Returns `model` with each of Flax's norms running as jaxnorm's.

    The result is a copy that shares the variables of `model`, whose own layers are unchanged. If
    there is nothing to patch, it warns. It misses a layer made in a call, or held by a closure.

    It keeps the layers that `jaxnorm.linen.patch` keeps, a `GroupNorm` with `reduction_axes`, and a
    layer with both positive and negative axes, which may be repeats.

    Args:
        model: The model.
        adapters: Maps a hand-written class to a function that replaces its `__call__`. The
            function gets the layer and then the arguments of the call.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm
        from flax import nnx
        from jaxnorm.nnx import patch

        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs))
        assert len(jaxnorm.explain(patch(model), jnp.ones((2, 3)))) == 1
        ```
    """
    check_model("patch", model, "nnx")
    result, found = patched(model, check_adapters("patch", adapters))
    if not found:
        warn_of_nothing(model, stacklevel=2)
    return result


def patched(model: Any, adapters: Adapters) -> tuple[Any, bool]:
    """The copy, and whether any layer in it runs as ours or, being bridged, may."""
    model = nnx.clone(model, variables=False, graph=True)
    layers: list[Any] = [layer for _, layer in nnx.iter_modules(model, graph=True)]
    for layer in layers:
        if isinstance(layer, nnx.bridge.ToNNX):
            vars(layer)["to_nnx__module"] = patch_linen(layer.to_nnx__module, adapters, patched)
        else:
            object.__setattr__(layer, "__class__", _new_class(layer, dict(adapters)))
    kinds = (*_OURS.values(), nnx.bridge.ToNNX)
    return model, any(isinstance(layer, kinds) or ORIGIN in vars(type(layer)) for layer in layers)


def origin(cls: type) -> Any:
    """The class that `cls` was patched from, or else itself."""
    return vars(cls).get(ORIGIN, cls)


def base_among(layer: Any, table: Mapping[type, Any]) -> type | None:
    """The nearest of the layer's classes in `table`, if the layer had that one's call."""
    original = origin(type(layer))
    return closest(original, table, lambda base: original.__call__ is base.__call__)


def _can_serve(layer: Any, flax: type) -> bool:
    if flax is nnx.GroupNorm and layer.reduction_axes is not None:
        return False  # Flax then spreads the statistics along another axis than jaxnorm
    return can_serve(layer, [*added_options(flax, _OURS[flax]), *_READ_IF_PRESENT[flax]])


def _new_class(layer: Any, adapters: dict[type, Adapter]) -> type:
    cls: Any = type(layer)
    original = origin(cls)
    if adapted := base_among(layer, adapters):
        return subclass(original, None, adapters[adapted])
    flax = base_among(layer, _OURS)
    if flax is None or cls is not original or not _can_serve(layer, flax):
        return cls
    return _OURS[flax] if cls is flax else subclass(original, _OURS[flax], None)


@cache
def subclass(cls: Any, ours: type | None, adapter: Adapter | None) -> type:
    """A user's class, with the call of one of our classes or with an adapter."""
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace[ORIGIN] = cls
    # Pickle cannot find this class by its name, so it is told how to make it again.
    namespace["__reduce__"] = lambda self: (_blank, (cls, ours, adapter), self.__getstate__())
    if adapter not in (None, run_recognized):
        namespace["__call__"] = lambda self, *args, **kwargs: adapter(self, *args, **kwargs)
    bases = (cls,) if ours is None else (cls, ours)
    return type(cls)(cls.__name__, bases, namespace, pytree=jax.tree_util.is_tree_node(cls))


def _blank(cls: type, ours: type | None, adapter: Adapter | None) -> Any:
    return object.__new__(subclass(cls, ours, adapter))
