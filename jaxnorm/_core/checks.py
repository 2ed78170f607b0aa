"""Validation of a layer's arguments, with errors that name the cause and the likely fix."""

import math
import numbers
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import Activation, Axes
from jaxnorm._core.collectives import Sync

AxesLike = int | Sequence[int]
IndexGroups = Sequence[Sequence[int]]


@dataclass(frozen=True)
class ComplexInput:
    """How the modules pass a complex `x`, which Flax allows and the functions refuse."""

    value: Array


def check_integer(layer: str, name: str, value: Any, low: int | None = None) -> int:
    if isinstance(value, bool | jax.core.Tracer) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{layer}: {name} is {value!r}, but must be a static integer.")
    if low is not None and int(value) < low:
        raise ValueError(f"{layer}: {name} is {value}, but must be at least {low}.")
    return operator.index(value)


def check_scalar(layer: str, name: str, value: Any, low: float, high: float = math.inf) -> Any:
    """A real scalar, as a float unless it is traced. A traced one's range cannot be checked."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if not (
        value.shape == () and jnp.isrealobj(value) if is_array else isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{layer}: {name} is {value!r}, but must be a real scalar.")
    if isinstance(value, jax.core.Tracer):
        return value
    if not low <= float(value) <= high:
        expected = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{layer}: {name} is {value}, but must be {expected}.")
    return float(value)


def check_constant(layer: str, name: str, value: Any, low: float = 0) -> float:
    """A real scalar that is compiled into the program."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{layer}: {name} is traced, but must be a Python number. Close over it, or name it "
            "in jit's static_argnames."
        )
    return check_scalar(layer, name, value, low)


class Checker:
    """Checks `x`, and then other arguments against it. Each method returns the normal form."""

    def __init__(self, layer: str, x: ArrayLike | ComplexInput, name: str = "x") -> None:
        self.layer, self.name = layer, name
        self.x = x.value if isinstance(x, ComplexInput) else self.floats(name, x)

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.layer}: {message}")

    def array(self, name: str, value: Any) -> Array:
        try:
            return jnp.asarray(value)
        except (TypeError, ValueError) as error:
            message = f"{self.layer}: {name} is a {type(value).__name__}, but must be an array."
            raise TypeError(message) from error

    def floats(self, name: str, value: Any) -> Array:
        array = self.array(name, value)
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(
                f"{self.layer}: {name} has dtype {array.dtype}, but must be real floating point. "
                f"Convert it, for example with {name}.astype('float32')."
            )
        return array

    def axes(self, name: str, value: AxesLike) -> Axes:
        """Non-negative and in ascending order."""
        given = value if isinstance(value, Iterable) else (value,)
        axes = [check_integer(self.layer, name, axis) for axis in given]
        rank = self.x.ndim
        if not all(-rank <= axis < rank for axis in axes):
            raise self.error(
                f"{name}={value} is out of range for {self.name} of shape {self.x.shape}, "
                f"which has {rank} axes."
            )
        if len({axis % rank for axis in axes}) < len(axes):
            raise self.error(
                f"{name}={value} has a repeated axis for {self.name} of shape {self.x.shape}. "
                "Name each axis once."
            )
        return tuple(sorted(axis % rank for axis in axes))

    def single_axis(self, name: str, value: AxesLike) -> int:
        axes = self.axes(name, value)
        if len(axes) != 1:
            raise self.error(f"{name}={value} names {len(axes)} axes, but must name exactly one.")
        return axes[0]

    def per_feature(self, name: str, value: Any, features: Axes, option: str = "axis") -> Array:
        """An array of exactly the features' shape."""
        array, shape = self.array(name, value), self.x.shape
        if jnp.iscomplexobj(array) and not jnp.iscomplexobj(self.x):
            raise TypeError(f"{self.layer}: {name} has dtype {array.dtype}, but must be real.")
        expected = tuple(shape[axis] for axis in features)
        if array.shape == expected:
            return array
        fits = [axis for axis, n in enumerate(shape) if array.shape == (n,)]
        if not fits:
            fix = f"Pass an array of shape {expected}; nothing is broadcast."
        elif fits[-1] == len(shape) - 1:
            fix = f"For channels-last input, pass {option}=-1."
        elif 1 in fits:
            fix = f"For channels-first input, pass {option}=1."
        else:
            fix = f"If the features are on axis {fits[0]}, pass {option}={fits[0]}."
        where = features[0] if len(features) == 1 else features
        raise self.error(
            f"{name} has shape {array.shape}, but {self.name} of shape {shape} has features of "
            f"shape {expected} on {option}={where}. {fix}"
        )

    def parameter(self, name: str, value: ArrayLike | None, features: Axes) -> Array | None:
        return None if value is None else self.per_feature(name, value, features)

    def mask(self, value: ArrayLike | None) -> Array | None:
        """Boolean and of the rank of `x`."""
        if value is None:
            return None
        mask, shape = self.array("mask", value), self.x.shape
        padded = (1,) * (len(shape) - mask.ndim) + mask.shape
        if mask.ndim > len(shape) or any(
            m not in (1, n) for m, n in zip(padded, shape, strict=True)
        ):
            raise self.error(
                f"mask has shape {mask.shape}, which does not broadcast to x's shape {shape}. "
                "Give it size 1 on the axes that it does not span, as in mask[..., None]."
            )
        return mask.astype(bool).reshape(padded)

    def dtype(self, value: DTypeLike | None) -> np.dtype:
        """The dtype of `y`."""
        if value is None:
            return self.x.dtype
        dtype = jax.dtypes.canonicalize_dtype(value)
        if not jnp.issubdtype(dtype, jnp.inexact if jnp.iscomplexobj(self.x) else jnp.floating):
            raise TypeError(f"{self.layer}: dtype is {dtype}, but must be real floating point.")
        return dtype

    def activation(self, value: Activation | None) -> Activation | None:
        if value not in (None, "relu", "silu"):
            raise self.error(f"activation is {value!r}, but must be None, 'relu' or 'silu'.")
        return value

    def sync(self, axis_name: Hashable | None, groups: IndexGroups | None) -> Sync | None:
        if axis_name is None:
            return None
        names = tuple(axis_name) if isinstance(axis_name, list | tuple) else (axis_name,)
        try:
            shards = list(range(lax.axis_size(names)))
        except NameError as error:
            raise self.error(
                f"axis_name={axis_name!r} is not a mapped axis here. Call the layer under "
                "shard_map, pmap or vmap with that name. Under jit alone, leave axis_name out: "
                "the statistics already span a sharded batch."
            ) from error
        groups = [shards] if groups is None else groups
        if sorted(shard for group in groups for shard in group) != shards:
            raise self.error(
                f"axis_index_groups is {groups}, but must name each of the {len(shards)} shards "
                f"of {axis_name!r} exactly once."
            )
        return Sync(names, tuple(tuple(map(int, group)) for group in groups))
