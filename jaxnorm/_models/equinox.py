"""Equinox. A fused module has the same fields, and so the same leaves under the same paths."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxnorm._models import classes
from jaxnorm._models.frameworks import Framework
from jaxnorm._models.function import FusedTree


class Equinox(Framework):
    models = (eqx.Module,)

    def fuse(self, model: Any) -> Any:
        if isinstance(model, type):
            return _fused_class(model)
        if hasattr(model, "__wrapped__"):  # a method, or a result of `filter_jit` or the like
            return FusedTree(model)
        return classes.as_instance_of(_fused_class(model.__class__), model)

    def parameters(self, model: Any) -> Any:
        if hasattr(model, "__wrapped__") and not jax.tree.leaves(eqx.filter(model, eqx.is_array)):
            return None  # a function under `filter_jit` or the like
        return eqx.filter(model, _is_parameter)

    def holding(self, model: Any, params: Any) -> AbstractContextManager[Any]:
        return nullcontext(eqx.combine(params, model))


def _is_parameter(leaf: Any) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return eqx.is_inexact_array(leaf)


@functools.cache
def _fused_class(cls: type) -> type:
    if classes.is_fused(cls):
        return cls
    return classes.subclass(cls, classes.fused_methods(cls, eqx.Module))


FRAMEWORK = Equinox()
