"""Telling a user's subclass from the class that it extends: whose call, and whose attributes.

Our layers have options that Flax's lack. A subclass that was written for Flax may have an attribute
of the same name, which its own call applies. Reading that as our option would apply it twice.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any


def written(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` without the wrappers of Flax and of `patch`, but with a user's decorators."""

    def is_users(function: Any) -> bool:
        module = getattr(function, "__globals__", {}).get("__name__", "")
        return not module.startswith(("flax.", "jaxnorm.", "jax."))

    return inspect.unwrap(function, stop=is_users)


@cache
def added_options(flax: Any, ours: Any) -> frozenset[str]:
    """The options that our class has and Flax's lacks."""
    theirs = inspect.signature(flax.__init__).parameters
    return frozenset(inspect.signature(ours.__init__).parameters).difference(theirs)


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("jaxnorm.")


def contested(cls: Any) -> dict[str, Any]:
    """The options that a subclass with a call of its own might also define, with their defaults."""
    ours: Any = next(filter(_is_ours, cls.__mro__), None)
    if ours is None or ours is cls or written(cls.__call__) is written(ours.__call__):
        return {}
    flax = next((base for base in ours.__bases__ if base.__module__.startswith("flax.")), None)
    if flax is None or flax.__name__ != ours.__name__:
        return {}
    parameters = inspect.signature(ours.__init__).parameters
    return {name: parameters[name].default for name in added_options(flax, ours)}


def declared(cls: type) -> dict[str, Any]:
    """The class attributes and annotations that a subclass adds to our class."""
    own = cls.__mro__[: next(i for i, base in enumerate(cls.__mro__) if _is_ours(base))]
    found: dict[str, Any] = {}
    for base in reversed(own):
        found |= dict.fromkeys(inspect.get_annotations(base)) | dict(vars(base))
    return found


def refuse_clashes(layer: Any, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Raises if the subclass gave an attribute another value than the option of that name has."""
    for name in sorted(theirs.keys() & ours.keys()):
        value, option = theirs[name], ours[name]
        if name == "axis" and option is None:
            option = -1 if value is not None else None
        if value is not option and not (isinstance(value, int | float | str) and value == option):
            raise TypeError(
                f"{type(layer).__name__}: this subclass has its own __call__ and its own {name}, "
                f"but jaxnorm's layer has an option or a variable called {name} too, so it could "
                "apply twice. Rename the subclass's. If you mean jaxnorm's option, pass it to the "
                "constructor instead."
            )


def check_fields(layer: Any) -> None:
    """For a linen layer, whose options are the fields of a dataclass."""
    if options := contested(type(layer)):
        fields = declared(type(layer))
        annotated = {
            name
            for cls in type(layer).__mro__
            if not _is_ours(cls)
            for name in inspect.get_annotations(cls)
        }
        values = {
            n: getattr(layer, n) if n in annotated else fields[n] for n in fields.keys() & options
        }
        refuse_clashes(layer, values, options)


class View:
    """A layer of Flax's as our code reads it. Subclasses add the defaults of our own options."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
