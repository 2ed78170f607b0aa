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


def public_methods(cls: type, base: type) -> list[str]:
    """The names of those that `cls` adds to its framework's `base`, `__call__` among them."""
    taken = {*dir(base), *getattr(cls, "__dataclass_fields__", ())}
    added = (name for name in dir(cls) if name not in taken)
    public = (name for name in added if name == "__call__" or not name.startswith("_"))
    return [name for name in public if _is_method(inspect.getattr_static(cls, name))]


def fused_methods(cls: type, base: type) -> dict[str, Fused]:
    names = public_methods(cls, base)
    return {name: Fused(getattr(cls, name), is_minor=name != "__call__") for name in names}


def _is_method(attribute: Any) -> bool:
    """Also one that a transform such as `jit` has wrapped in an object."""
    if isinstance(attribute, staticmethod | Fused) or inspect.isgeneratorfunction(attribute):
        return False
    return callable(attribute) and hasattr(type(attribute), "__get__")


def subclass(cls: type, namespace: dict[str, Any], **options: Any) -> type:
    # The name stays, since linen names a submodule and its variables after it.
    kept = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace = {**kept, ORIGIN: cls, **namespace}
    fused = pickling.metaclass(type(cls))(cls.__name__, (cls,), namespace, **options)
    fused.__reduce_ex__ = _reduce_model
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
