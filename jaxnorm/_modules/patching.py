"""What both `patch` functions decide: which layers can run as ours, and under which adapter."""

import numbers
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from flax import linen as nn

from jaxnorm._modules.bridges import loaded_nnx

Adapter = Callable[..., Any]
Adapters = tuple[tuple[type, Adapter], ...]  # hashable, since it is part of cache keys


def check_model(function: str, model: Any, api: str) -> None:
    """Raises unless `model` is a module of `api`, which is "linen" or "nnx"."""
    bases = {"linen": nn.Module} | ({"nnx": nnx.Module} if (nnx := loaded_nnx()) else {})
    if isinstance(model, bases[api]):
        return
    other = "nnx" if api == "linen" else "linen"
    fix = f"For {'an NNX' if other == 'nnx' else 'a linen'} model, use jaxnorm.{other}.{function}."
    is_holder = not isinstance(model, (type, *bases.values()))
    for name, value in getattr(model, "__dict__", {}).items() if is_holder else ():
        for held in (key for key, base in bases.items() if isinstance(value, base)):
            call = f"jaxnorm.{held}.{function}(model.{name}"
            line = f"model.{name} = {call})" if function == "patch" else f"{call}, ...)"
            fix = f"A {type(model).__name__} only holds a module. Write: {line}"
    raise TypeError(
        f"{function}: model is {model!r:.80}, but must be an instance of flax.{api}.Module. {fix}"
    )


def check_adapters(function: str, adapters: Mapping[Any, Adapter] | None) -> Adapters:
    if adapters is None:
        return ()
    if not isinstance(adapters, Mapping):
        raise TypeError(
            f"{function}: adapters is a {type(adapters).__name__}, but must map classes to "
            "functions, as in {MyNorm: lambda layer, x: ...}."
        )
    modules = (nn.Module, nnx.Module) if (nnx := loaded_nnx()) else nn.Module
    for cls, adapter in adapters.items():
        if not (isinstance(cls, type) and issubclass(cls, modules) and _has_call(cls)):
            raise TypeError(
                f"{function}: adapters has the key {cls!r}, but each must be a linen or NNX module "
                "class with a __call__."
            )
        if not (callable(adapter) and isinstance(adapter, Hashable)):
            raise TypeError(
                f"{function}: the adapter for {cls.__name__} is {adapter!r}, but must be a "
                "hashable function of the layer and the arguments of its call."
            )
    return tuple(adapters.items())


def _has_call(cls: type) -> bool:
    return any("__call__" in vars(base) for base in cls.__mro__)


def merge_adapters(old: Adapters, new: Adapters) -> Adapters:
    return tuple((dict(old) | dict(new)).items())


def closest(cls: type, table: Mapping[type, Any], same_call: Callable[[type], bool]) -> type | None:
    """The nearest base of `cls` in `table`, unless `cls` has put a call of its own over it."""
    return next((base for base in cls.__mro__ if base in table and same_call(base)), None)


def can_serve(layer: Any, reserved: Iterable[str], rank: int | None = None) -> bool:
    """Whether our code takes the options of this layer of Flax's, and means the same by them.

    `reserved` are the attributes that only our code reads. `rank` is the input's, if known.
    """
    axes = (getattr(layer, name, None) for name in ("axis", "feature_axes", "reduction_axes"))
    return (
        not any(hasattr(layer, name) for name in reserved)
        and _is_between(layer.epsilon, 0, sys.float_info.max)
        and _is_between(getattr(layer, "momentum", 0), 0, 1)
        and getattr(layer, "force_float32_reductions", True)
        and (layer.axis_name is not None or layer.axis_index_groups is None)
        and all(_are_distinct(given, rank) for given in axes)
    )


def _is_between(value: Any, low: float, high: float) -> bool:
    return isinstance(value, numbers.Real) and low <= float(value) <= high


def _are_distinct(axes: Any, rank: int | None) -> bool:
    """Flax takes no axes and repeated ones. Without a rank, 1 and -1 may be a repeat."""
    if not isinstance(axes, Iterable):
        return True
    axes = [int(axis) for axis in axes]
    if rank:
        axes = [axis % rank for axis in axes]
    return len(set(axes)) == len(axes) and len({axis < 0 for axis in axes}) == 1


def warn_of_nothing(model: Any, stacklevel: int) -> None:
    warnings.warn(
        f"patch: {type(model).__name__} has no norm that jaxnorm can run, so nothing changes. For "
        "hand-written norms, use jaxnorm.fuse, or pass adapters={TheClass: function}.",
        stacklevel=stacklevel + 1,
    )
