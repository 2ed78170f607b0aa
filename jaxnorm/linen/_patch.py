"""`patch` for linen: a subclass of the model's class, whose methods switch the norms as they run.

Linen builds its layers anew in each call and clones a model by its class, so the class is the
only place where the switch lasts.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial, wraps
from typing import Any, TypeVar

import jax
from flax import linen as nn

from jaxnorm._modules.patching import (
    Adapter,
    Adapters,
    check_adapters,
    check_model,
    merge_adapters,
    warn_of_nothing,
)
from jaxnorm.linen._intercept import patching, recording

Model = TypeVar("Model", bound=nn.Module)

_ORIGIN = "_jaxnorm_origin"  # on a patched class: the class that it came from, and the adapters
_UNCHECKED = "_jaxnorm_unchecked"  # on a result of `patch`, until its first whole run

_retrace = jax.make_user_context(None)  # a new value gets past jit's cache


class _Bare(nn.Module):
    """Has only the attributes that linen gives to every module."""


def patch(model: Model, *, adapters: Mapping[Any, Adapter] | None = None) -> Model:
    """Returns `model` with each of Flax's norms running as jaxnorm's.

    The result has the same variables, fields and methods, and `model` is unchanged. A layer that
    jaxnorm cannot serve exactly stays as it is. Linen knows its layers only during a call, so if
    there is nothing to patch, the warning comes from the first `init` or `apply`.

    Args:
        model: The model.
        adapters: Maps a hand-written class to a function that replaces its `__call__`. The
            function gets the bound layer and then the arguments of the call.

    Example:
        ```python
        import jax, jax.numpy as jnp, jaxnorm
        from flax import linen as nn
        from jaxnorm.linen import patch

        model, x = nn.Sequential([nn.Dense(4), nn.LayerNorm()]), jnp.ones((2, 3))
        variables = model.init(jax.random.key(0), x)
        assert len(jaxnorm.explain(patch(model).apply, variables, x)) == 1
        ```
    """
    check_model("patch", model, "linen")
    result = patched(model, check_adapters("patch", adapters))
    vars(result)[_UNCHECKED] = True
    return result


def patched(model: Any, adapters: Adapters) -> Any:
    twin = _blank(type(model), adapters)
    vars(twin).update(vars(model))
    # A bound model already has its name and its scope. The result takes over both.
    if model.scope is not None:
        return twin.clone(parent=model.scope.rewound())
    # Cloning runs `__init__` with every field, which spoils a record of the arguments it was given.
    result, linens = twin.clone(parent=model.parent), vars(_Bare(parent=None))
    own = vars(model).keys() - linens.keys() - {field.name for field in dataclasses.fields(model)}
    vars(result).update({name: vars(model)[name] for name in own})
    return result


def _blank(cls: type, adapters: Adapters) -> Any:
    return object.__new__(_patched_class(cls, adapters))


def origin(cls: type) -> tuple[type, Adapters]:
    """The class that `cls` was patched from, and with which adapters, or else itself."""
    return vars(cls).get(_ORIGIN, (cls, ()))


def _patched_class(cls: type, adapters: Adapters) -> type:
    original, earlier = origin(cls)
    return _subclass(original, merge_adapters(earlier, adapters))


@lru_cache(maxsize=1024)  # bounded, since a lifted transform makes a new class in each call
def _subclass(cls: Any, adapters: Adapters) -> type:
    def switched(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            with patching(adapters):
                return method(*args, **kwargs)

        return run

    def adopting(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def run(self: Any) -> None:
            method(self)
            _patch_children(self, adapters)

        return run

    methods: dict[str, Any] = {name: switched(getattr(cls, name)) for name in _own_methods(cls)}
    methods |= {
        "apply": _checked(switched(cls.apply)),
        "init_with_output": _checked(switched(cls.init_with_output)),
        "setup": adopting(switched(cls.setup)),
        "__post_init__": adopting(cls.__post_init__),
        "__eq__": lambda self, other: type(self) is type(other) and cls.__eq__(self, other),
        "__reduce__": lambda self: (_blank, (cls, adapters), vars(self)),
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
        if inspect.isfunction(inspect.getattr_static(cls, name))
        and (name == "__call__" or name not in taken)
    ]


def _patch_children(module: Any, adapters: Adapters) -> None:
    """For calls such as `bound.encoder(x)`, which pass through no method of the model.

    A bound module's children are its own copies, so nobody else sees their class change.
    """
    if module.scope is None:
        return
    attributes = list(vars(module).values())
    for child in _modules_in(attributes):
        if child.parent is module:
            object.__setattr__(child, "__class__", _patched_class(type(child), adapters))
            _patch_children(child, adapters)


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
        if kwargs.get("method") is not None or _UNCHECKED not in vars(self):
            return call()
        with recording() as served:
            result = call()
            if not served:
                _trace_afresh(call)
        vars(self).pop(_UNCHECKED, None)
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
