"""A patched linen model: a subclass of its class, whose methods switch the norms as they run.

Linen builds its layers anew in each call and clones a model by its class, so the class is the
only place where the switch lasts.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial, wraps
from types import FunctionType
from typing import Any

import jax
from flax import linen as nn

from jaxnorm._models.function import Fused
from jaxnorm._modules.patching import Adapters, merge_adapters, warn_of_nothing
from jaxnorm.linen._intercept import PatchNnx, patching, recording

_ORIGIN = "_jaxnorm_origin"  # on a patched class: the class that it came from, and the adapters
UNCHECKED = "_jaxnorm_unchecked"  # on a result of `patch`, until its first whole run

_retrace = jax.make_user_context(None)  # a new value gets past jit's cache


class _Bare(nn.Module):
    """Has only the attributes that linen gives to every module."""


def patched(model: Any, adapters: Adapters, patch_nnx: PatchNnx) -> Any:
    twin = blank(type(model), adapters, patch_nnx)
    vars(twin).update(vars(model))
    # A bound model already has its name and its scope. The result takes over both.
    if model.scope is not None:
        return twin.clone(parent=model.scope.rewound())
    # Cloning runs `__init__` with every field, which spoils a record of the arguments it was given.
    result, linens = twin.clone(parent=model.parent), vars(_Bare(parent=None))
    own = vars(model).keys() - linens.keys() - {field.name for field in dataclasses.fields(model)}
    vars(result).update({name: vars(model)[name] for name in own})
    return result


def blank(cls: type, adapters: Adapters, patch_nnx: PatchNnx) -> Any:
    return object.__new__(_patched_class(cls, adapters, patch_nnx))


def _patched_class(cls: type, adapters: Adapters, patch_nnx: PatchNnx) -> type:
    original, earlier = vars(cls).get(_ORIGIN, (cls, ()))
    return _subclass(original, merge_adapters(earlier, adapters), patch_nnx)


@lru_cache(maxsize=1024)  # bounded, since a lifted transform makes a new class in each call
def _subclass(cls: Any, adapters: Adapters, patch_nnx: PatchNnx) -> type:
    def switched(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            with patching(adapters, patch_nnx):
                return method(*args, **kwargs)

        return run

    def adopting(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def run(self: Any) -> None:
            method(self)
            _patch_children(self, partial(_patched_class, adapters=adapters, patch_nnx=patch_nnx))

        return run

    methods: dict[str, Any] = {name: switched(getattr(cls, name)) for name in _own_methods(cls)}
    methods |= {
        "apply": _checked(switched(cls.apply)),
        "init_with_output": _checked(switched(cls.init_with_output)),
        "setup": adopting(switched(cls.setup)),
        "__post_init__": adopting(cls.__post_init__),
        "__eq__": lambda self, other: type(self) is type(other) and cls.__eq__(self, other),
        "__reduce__": lambda self: (blank, (cls, adapters, patch_nnx), vars(self)),
    }
    # Linen has wrapped the methods once already, and would replace the last two with its own.
    namespace = {name: nn.nowrap(method) for name, method in methods.items()}
    kept = ("__module__", "__qualname__", "__doc__", "__init__", "__hash__")
    namespace |= {name: getattr(cls, name) for name in kept}
    # The name stays, since a parent names its submodules and their variables after it.
    return type(cls)(cls.__name__, (cls,), {**namespace, _ORIGIN: (cls, adapters)})


def _own_methods(cls: Any) -> list[str]:
    """Those that the model adds to `nn.Module`."""
    taken = {*dir(nn.Module), *(field.name for field in dataclasses.fields(cls))}
    return [
        name
        for name in dir(cls)
        if isinstance(inspect.getattr_static(cls, name), FunctionType | Fused)
        and (name == "__call__" or name not in taken)
    ]


def _patch_children(module: Any, new_class: Callable[[type], type]) -> None:
    """For calls such as `bound.encoder(x)`, which pass through no method of the model.

    A bound module's children are its own copies, so nobody else sees their class change.
    """
    if module.scope is None:
        return
    attributes = list(vars(module).values())
    for child in _modules_in(attributes):
        if child.parent is module:
            object.__setattr__(child, "__class__", new_class(type(child)))
            _patch_children(child, new_class)


def _modules_in(value: Any) -> list[nn.Module]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [module for item in value for module in _modules_in(item)]
    return [value] if isinstance(value, nn.Module) else []


def _checked(method: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the warning to `apply` or `init`. With `method=`, only a part of the model may run."""

    @wraps(method)
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(method, self, *args, **kwargs)
        if kwargs.get("method") is not None or UNCHECKED not in vars(self):
            return call()
        with recording() as served:
            result = call()
            if not served:
                _trace_afresh(call)
        vars(self).pop(UNCHECKED, None)
        if not served:
            warn_of_nothing(self, stacklevel=2)
        return result

    return run


def _trace_afresh(call: Callable[[], Any]) -> None:
    """Reaches the layers that a cached `nn.jit` skipped, if the model can be traced at all."""

    def run() -> None:
        call()

    with _retrace(object()), suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        jax.eval_shape(run)
