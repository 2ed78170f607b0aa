"""A fused function. In a class it is a method, and that is all that makes a model fused."""

import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

import jax

from jaxnorm._fuse.arguments import TracedCall, is_in_traced_call, name_of
from jaxnorm._fuse.functions import run_fused, warn
from jaxnorm._fuse.objects import holds_arrays
from jaxnorm._models import frameworks, pickling
from jaxnorm._models.frameworks import Function

_NEEDS_VALUES = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class _ReturnsFunction(Exception):
    """That function may hold tracers, or a copy of the model, where nobody can replace them."""


class Fused:
    """`fn` with its norms fused. `is_minor` marks a model's method that need not have any."""

    __wrapped__: Any

    def __init__(self, fn: Function, is_minor: bool = False) -> None:
        # Frameworks mark a function by its attributes, as `nn.compact` does.
        has_marks = isinstance(fn, FunctionType | MethodType)
        functools.update_wrapper(self, fn, updated=["__dict__"] if has_marks else [])
        self._is_minor = is_minor

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn = self.__wrapped__
        if inspect.isfunction(fn) and args and _is_method_of_model(fn, args[0]):
            fn, args = MethodType(fn, args[0]), args[1:]
        if inspect.ismethod(fn) and (framework := frameworks.framework_of(fn.__self__)):
            return self._call_model(framework, type(fn.__self__).__name__, fn, args, kwargs)
        for framework in frameworks.loaded():
            if name := framework.name_of_model(fn):
                return self._call_model(framework, name, fn, args, kwargs)
        return run_fused(TracedCall(fn, args, kwargs), name_of(fn))

    def _call_model(
        self, framework: frameworks.Framework, name: str, method: Any, args: Any, kwargs: Any
    ) -> Any:
        """A method that cannot be traced runs as it is, and the methods that it calls are fused."""
        if is_in_traced_call() or (self._is_minor and not holds_arrays((args, kwargs))):
            return method(*args, **kwargs)
        # With `method=`, linen's `apply` runs a minor method.
        is_minor = self._is_minor or kwargs.get("method") is not None

        def run(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
            return run_fused(TracedCall(fn, args, kwargs), None if is_minor else name, True)

        traced = _returning_no_function(method) if is_minor else method
        try:
            return framework.call(run, traced, args, kwargs)
        except (*_NEEDS_VALUES, _ReturnsFunction):
            pass
        result = method(*args, **kwargs)
        if not is_minor:
            warn(
                f"fuse: {name} needs the values of its arrays, so it cannot be traced and runs as "
                "it is. Fuse those of its submodules that can run under jax.jit."
            )
        return result

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and bool(self.__wrapped__ == other.__wrapped__)

    def __hash__(self) -> int:
        try:
            return hash(self.__wrapped__)
        except TypeError:  # `jit` takes it all the same
            return hash(type(self.__wrapped__))

    def __reduce__(self) -> Any:
        return pickling.reduce(self, self.__wrapped__)

    def __repr__(self) -> str:
        return f"fuse({self.__wrapped__!r})"


def _is_method_of_model(fn: Function, first: Any) -> bool:
    return hasattr(type(first), fn.__name__) and frameworks.framework_of(type(first)) is not None


def _returning_no_function(method: Function) -> Function:
    if isinstance(method, MethodType):
        return MethodType(_returning_no_function(method.__func__), method.__self__)

    @functools.wraps(method)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if any(map(_is_function, jax.tree.leaves(result))):
            raise _ReturnsFunction
        return result

    return checked


def _is_function(leaf: Any) -> bool:
    return callable(leaf) and not frameworks.framework_of(leaf)


@jax.tree_util.register_pytree_node_class
class FusedTree(Fused):
    """A callable pytree of no framework that we know. It keeps its leaves, so it still trains."""

    def tree_flatten(self) -> tuple[tuple[Any], None]:
        return (self.__wrapped__,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any]) -> "FusedTree":
        return cls(*children)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or name == "_is_minor":
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)
