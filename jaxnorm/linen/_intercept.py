"""Running Flax's linen norms as ours, for the length of a call."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

import jax
import numpy as np
from flax import linen as nn

from jaxnorm._modules.bridges import converting, is_bridge_call
from jaxnorm._modules.patching import Adapters, can_serve, closest, merge_adapters
from jaxnorm._modules.subclasses import View, added_options, written
from jaxnorm._pickles import run_recognized
from jaxnorm.linen._batch import BatchNorm
from jaxnorm.linen._stateless import GroupNorm, InstanceNorm, LayerNorm, RMSNorm

# Patches the NNX model in a `ToLinen`. It returns the copy, and whether that has any norm.
PatchNnx = Callable[[Any, Adapters], tuple[Any, bool]]

_OURS: dict[type, Any] = {
    nn.BatchNorm: BatchNorm,
    nn.GroupNorm: GroupNorm,
    nn.InstanceNorm: InstanceNorm,
    nn.LayerNorm: LayerNorm,
    nn.RMSNorm: RMSNorm,
}

# None outside a patched model. It is part of jit's cache key, so `nn.jit` never gives a patched
# model an unpatched trace, or the reverse.
_adapters = jax.make_user_context(None)

_served: ContextVar[set[type] | None] = ContextVar("served", default=None)


@contextmanager
def patching(adapters: Adapters, patch_nnx: PatchNnx) -> Iterator[None]:
    """Within it, norms run as ours. The adapters of an inner model add to an outer one's."""
    outer = _adapters.value
    with ExitStack() as stack:
        if outer is None:
            stack.enter_context(nn.intercept_methods(partial(_intercept, patch_nnx)))
        stack.enter_context(_adapters(merge_adapters(outer or (), adapters)))
        yield


@contextmanager
def recording() -> Iterator[set[type]]:
    """Gives the classes of the layers that run as ours within it."""
    served: set[type] = set()
    token = _served.set(served)
    try:
        yield served
    finally:
        _served.reset(token)
        _record(*served)


def _record(*classes: type) -> None:
    if (served := _served.get()) is not None:
        served.update(classes)


def _intercept(patch_nnx: PatchNnx, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if is_bridge_call(context):
        with converting(layer, partial(_patch_bridged, patch_nnx)):
            return method(*args, **kwargs)
    if isinstance(layer, tuple(_OURS.values())):
        _record(type(layer))

    def choose(original: Callable[..., Any], x: Any) -> Callable[..., Any]:
        replacement = _replacement(layer, original, x)
        if replacement is not None:
            _record(type(layer))
        return replacement or original

    return proceed_with(choose, method, args, kwargs, context)


def proceed_with(
    choose: Callable[[Any, Any], Any], method: Any, args: Any, kwargs: Any, context: Any
) -> Any:
    """Goes on with an intercepted call, but runs `choose(original, x)` in place of the method."""
    original, end = context.orig_method.func, context.orig_method

    @wraps(original)
    def ours(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return choose(original, args[0] if args else kwargs.get("x"))(layer, *args, **kwargs)

    # Interceptors that the model entered lie between this one and the method, and must still run.
    # Their chain ends in this call's own `partial`, so ours goes in there.
    end.__setstate__((ours, end.args, end.keywords, None))
    return method(*args, **kwargs)


def _patch_bridged(patch_nnx: PatchNnx, model: Any) -> Any:
    model, found = patch_nnx(model, _adapters.value)
    if found:
        _record(type(model))
    return model


def _replacement(layer: nn.Module, method: Any, x: Any) -> Callable[..., Any] | None:
    """What to run in place of an intercepted method, if anything."""
    if written(method) is not written(type(layer).__call__):
        return None
    adapters = dict(_adapters.value)
    if adapted := base_among(layer, adapters):
        return method if adapters[adapted] is run_recognized else adapters[adapted]
    flax, rank = base_among(layer, _OURS), getattr(x, "ndim", None)
    return our_call(flax) if flax and _can_serve(layer, flax, rank) else None


def base_among(layer: nn.Module, table: Mapping[type, Any]) -> type | None:
    """The nearest of the layer's classes in `table`, if the layer has that one's call."""
    # Unwrapping sees through the subclasses that lifted transforms and `patch` make.
    call = written(type(layer).__call__)
    return closest(type(layer), table, lambda base: written(base.__call__) is call)


def _can_serve(layer: nn.Module, flax: type, rank: int | None) -> bool:
    if flax is nn.InstanceNorm and rank == 1 + np.size(layer.feature_axes):
        return False  # its input has no spatial axis
    return can_serve(layer, added_options(flax, _OURS[flax]), rank)


@cache
def our_call(flax: type, **options: Any) -> Callable[..., Any]:
    """Our call on Flax's layer. A second module would show in `tabulate` and the intermediates."""
    ours = _OURS[flax]
    added = added_options(flax, ours)
    defaults = {f.name: f.default for f in dataclasses.fields(ours) if f.name in added}
    view, call = type(flax.__name__, (View,), defaults | options), written(ours.__call__)
    return lambda layer, *args, **kwargs: call(view(layer), *args, **kwargs)
