"""Recalibrating and freezing the `BatchNorm` of Flax's linen, for the length of a call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from jaxnorm._modules.batch import FOREIGN, ROLE
from jaxnorm._modules.bridges import converting, is_bridge_call
from jaxnorm._modules.evaluation import FLAGS, evaluating
from jaxnorm._modules.subclasses import written
from jaxnorm.linen._batch import BatchNorm
from jaxnorm.linen._intercept import our_call, proceed_with

_task = jax.make_user_context(None)  # part of jit's cache key, so that `nn.jit` traces again


def _is_call_of(cls: Any, context: Any) -> bool:
    """It is also that of a subclass which has reached `super().__call__`."""
    return written(context.orig_method.func) is written(cls.__call__)


@contextmanager
def recalibrating(with_room: Callable[[Any], Any]) -> Iterator[None]:
    """Flax's batch norms run as ours, and all other layers evaluate.

    Each `ToLinen` runs `with_room(model)` for its NNX model.
    """

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if is_bridge_call(context):
            with converting(layer, with_room):
                return method(*args, **kwargs)
        if layer.scope is None:
            return method(*args, **kwargs)
        for flag in FLAGS:
            if vars(layer).get(flag) is False:
                object.__setattr__(layer, flag, True)  # a bound layer is this call's own
        args, kwargs = evaluating(context.orig_method, args, kwargs)
        if not layer.has_variable("batch_stats", ROLE):
            return method(*args, **kwargs)
        if _is_call_of(nn.BatchNorm, context):
            return proceed_with(lambda *_: our_call(nn.BatchNorm), method, args, kwargs, context)
        if not isinstance(layer, nn.BatchNorm) and layer.is_mutable_collection("batch_stats"):
            role = layer.get_variable("batch_stats", ROLE)
            layer.put_variable("batch_stats", ROLE, jnp.full_like(role, FOREIGN))
        return method(*args, **kwargs)

    with _task("recalibrate"), nn.intercept_methods(intercept):
        yield


@contextmanager
def freezing(freeze_nnx: Callable[[Any], Any]) -> Iterator[None]:
    """Every batch norm evaluates, and each `ToLinen` runs `freeze_nnx(model)`."""

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if is_bridge_call(context):
            with converting(context.module, freeze_nnx):
                return method(*args, **kwargs)
        if _is_call_of(nn.BatchNorm, context):
            frozen = our_call(nn.BatchNorm, frozen=True)
            return proceed_with(lambda *_: frozen, method, args, kwargs, context)
        if _is_call_of(BatchNorm, context):
            object.__setattr__(context.module, "frozen", True)  # a bound layer is this call's own
        return method(*args, **kwargs)

    with _task("freeze"), nn.intercept_methods(intercept):
        yield
