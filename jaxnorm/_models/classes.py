"""A fused model's class: a subclass of the same name, whose public methods are `Fused`.

Frameworks copy a model by its class, in every transform, so only there does the change last.
"""

import inspect
from typing import Any

from jaxnorm._models import pickling
from jaxnorm._models.function import Fused
from jaxnorm._models.pickling import ORIGIN


def is_fused(cls: type) -> bool:
    return ORIGIN in vars(cls)


def fused_methods(cls: type, base: type, main: str = "__call__") -> dict[str, Fused]:
    """`main`, and the public methods that `cls` adds to its framework's `base`."""
    taken = {*dir(base), *getattr(cls, "__dataclass_fields__", ())}
    names = [name for name in dir(cls) if name not in taken and not name.startswith("_")]
    methods = {name: inspect.getattr_static(cls, name, None) for name in [main, *names]}
    return {
        name: Fused(getattr(cls, name), is_minor=name != main)
        for name, method in methods.items()
        if _is_method(method)
    }


def _is_method(attribute: Any) -> bool:
    """Also one that a transform such as `jit` has wrapped in an object."""
    if isinstance(attribute, staticmethod | Fused) or inspect.isgeneratorfunction(attribute):
        return False
    return callable(attribute) and hasattr(type(attribute), "__get__")


def subclass(cls: type, namespace: dict[str, Any], **options: Any) -> type:
    # The name stays, since linen names a submodule and its variables after it.
    namespace = {"__doc__": cls.__doc__, ORIGIN: cls, **namespace}
    fused = pickling.metaclass(type(cls))(cls.__name__, (cls,), namespace, **options)
    fused.__reduce_ex__ = _reduce_model
    pickling.fused_classes.add(fused)
    return fused


def as_instance_of(cls: type, model: Any) -> Any:
    """A shallow copy of `model`, in another class."""
    twin: Any = object.__new__(cls)
    vars(twin).update(vars(model))
    return twin


def _reduce_model(model: Any, protocol: int) -> Any:
    cls = type(model)
    if not is_fused(cls) or pickling.has_taken_the_name(cls, vars(cls)[ORIGIN]):
        return object.__reduce_ex__(model, protocol)
    return pickling.by_fusing(as_instance_of(vars(cls)[ORIGIN], model))
