"""Equinox. A fused module has the same fields, and so the same leaves under the same paths."""

import functools
from typing import Any

import equinox as eqx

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


@functools.cache
def _fused_class(cls: type) -> type:
    if classes.is_fused(cls):
        return cls
    return classes.subclass(cls, classes.fused_methods(cls, eqx.Module))


FRAMEWORK = Equinox()
