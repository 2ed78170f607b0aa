"""What is fused is pickled as a call of `jaxnorm.fuse`, so no pickle names a private module."""

import copyreg
import functools
import itertools
import pkgutil
import sys
import weakref
from typing import Any


def by_fusing(original: Any) -> tuple[Any, ...]:
    """A result for `__reduce__`."""
    return sys.modules["jaxnorm"].fuse, (original,)


def reduce(fused: Any, original: Any) -> tuple[Any, ...]:
    """For a function or a class. After `@fuse`, the original's name leads to the fused one."""
    if has_taken_the_name(fused, original):
        return pkgutil.resolve_name, (f"{original.__module__}:{original.__qualname__}",)
    return by_fusing(original)


def has_taken_the_name(fused: Any, original: Any) -> bool:
    found: Any = sys.modules.get(getattr(original, "__module__", ""))
    for name in getattr(original, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is fused


ORIGIN = "_jaxnorm_unfused"  # on a fused class: the class that it came from


def _reduce_class(cls: type) -> Any:
    return reduce(cls, vars(cls)[ORIGIN]) if ORIGIN in vars(cls) else cls.__qualname__


@functools.cache
def metaclass(base: type) -> Any:
    """Only its metaclass can tell pickle how to store a class, such as one in a `GraphDef`."""
    derived = type(base.__name__, (base,), {})
    copyreg.pickle(derived, _reduce_class)
    return derived


class _Classes:
    """cloudpickle asks a class's metaclass only if it can find that class by its name."""

    def __init__(self) -> None:
        self._by_name: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    def add(self, cls: type) -> type:
        name = f"{cls.__name__.replace('.', '_')}_{next(self._numbers)}"
        self._by_name[name] = cls
        # Not this file's module, since `_modules` would take the class for one of our layers.
        cls.__module__, cls.__qualname__ = "jaxnorm", f"_models.pickling.fused_classes.{name}"
        return cls

    def __getattr__(self, name: str) -> type:
        if name not in self._by_name:
            raise AttributeError(name)
        return self._by_name[name]


fused_classes = _Classes()
