"""Validation of arguments, with errors that name the cause and the fix.

The functions check an option alone, and `Checker` checks arguments against `x`.
"""

import math
import numbers
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import ACTIVATIONS, Activation, Axes
from jaxnorm._backends.xla.values import nan_where
from jaxnorm._core.collectives import Sync

AxesLike = int | Sequence[int]
IndexGroups = Sequence[Sequence[int]]


def _check_static(layer: str, name: str, value: Any, kind: str) -> None:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{layer}: {name} is traced, but must be {kind}. Close over it, or name it in jit's "
            "static_argnames."
        )


def check_flag(layer: str, name: str, value: Any) -> bool:
    """True or False, or 1 or 0. Anything else has a truth value only by accident."""
    _check_static(layer, name, value, "a Python bool")
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic) and value.shape == ()
    if not (is_array or isinstance(value, int)) or value not in (0, 1):
        raise TypeError(f"{layer}: {name} is {value!r}, but must be True or False.")
    return bool(value)


def check_integer(layer: str, name: str, value: Any, low: int | None = None) -> int:
    _check_static(layer, name, value, "a Python int")
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{layer}: {name} is {value!r}, but must be a static integer.")
    if low is not None and int(value) < low:
        raise ValueError(f"{layer}: {name} is {value}, but must be at least {low}.")
    return operator.index(value)


def check_scalar(layer: str, name: str, value: Any, low: float, high: float = math.inf) -> Any:
    """A real scalar, as a float unless it is traced. A traced one is NaN if it is out of range."""
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    if not (
        value.shape == () and jnp.isrealobj(value) if is_array else isinstance(value, numbers.Real)
    ):
        raise TypeError(f"{layer}: {name} is {value!r}, but must be a real scalar.")
    if isinstance(value, jax.core.Tracer):
        return spoil_unless_between(value, low, high)
    if not low <= float(value) <= high:
        expected = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise ValueError(f"{layer}: {name} is {value}, but must be {expected}.")
    return float(value)


def spoil_unless_between(values: Any, low: float, high: float) -> Array:
    """NaN for those out of range, by more than a schedule's rounding could explain."""
    return nan_where((values < low * (1 - 1e-5)) | (values > high * (1 + 1e-5)), values)


def check_constant(
    layer: str, name: str, value: Any, low: float = 0, *, finite: bool = True
) -> float:
    """A real scalar that is compiled into the program."""
    _check_static(layer, name, value, "a Python number")
    constant = check_scalar(layer, name, value, low)
    if finite and math.isinf(constant):
        raise ValueError(f"{layer}: {name} is {constant}, but must be finite.")
    return constant


def check_epsilon(layer: str, value: Any, *, may_be_traced: bool = False) -> Any:
    is_traced = may_be_traced and isinstance(value, jax.core.Tracer)
    return (check_scalar if is_traced else check_constant)(layer, "epsilon", value, 0)


def check_integers(layer: str, name: str, value: Any, low: int | None = None) -> tuple[int, ...]:
    """An int or several, as a tuple."""
    is_single = not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0
    return tuple(check_integer(layer, name, n, low) for n in ([value] if is_single else value))


def check_dtype(layer: str, value: Any, *, allow_complex: bool = False) -> np.dtype:
    try:
        dtype = jax.dtypes.canonicalize_dtype(value)
    except TypeError as error:
        raise TypeError(f"{layer}: dtype is {value!r}, but must be one like 'float32'.") from error
    if not jnp.issubdtype(dtype, jnp.inexact if allow_complex else jnp.floating):
        raise TypeError(f"{layer}: dtype is {dtype}, but must be real floating point.")
    return dtype


def check_array(layer: str, name: str, value: Any) -> Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        message = f"{layer}: {name} is a {type(value).__name__}, but must be an array."
        raise TypeError(message) from error


def without_wrapping(value: Any) -> Any:
    """NumPy's integers as floats, if JAX would cut them to 32 bits and so change them."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu":
        narrow = value.astype(jax.dtypes.canonicalize_dtype(value.dtype), copy=False)
        if narrow.dtype != value.dtype and np.any(narrow != value):
            return value.astype(np.float64)
    return value


def is_concrete(value: Any) -> bool:
    """Whether its values can be seen while tracing."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def is_no_mask(values: Array, *, counts: bool) -> Array:
    """Whether numbers other than 0 and 1 suggest weights, or an additive mask.

    With `counts`, any positive value of an integer dtype means true, as in segment ids.
    """
    if counts and jnp.issubdtype(values.dtype, jnp.integer):
        return jnp.any(values < 0)
    return jnp.any((values != 0) & (values != 1))


def spoil_unless_mask(array: Array, mask: Any, *, counts: bool = True) -> Array:
    """`array`, but NaN if a traced `mask` holds what `Checker.mask` would refuse.

    An error would take a callback, which keeps the program out of JAX's compilation cache.
    """
    return nan_where(is_no_mask(jnp.asarray(mask), counts=counts), array)


def is_unchecked(mask: Any) -> bool:
    """Whether a mask holds numbers that `Checker.mask` could not see."""
    return not is_concrete(mask) and jnp.asarray(mask).dtype != bool


class Checker:
    """Checks `x`, and then other arguments against it. Each method returns the normal form."""

    def __init__(
        self, layer: str, x: ArrayLike, name: str = "x", *, allow_complex: bool = False
    ) -> None:
        self.layer, self.name, self.allow_complex = layer, name, allow_complex
        self.x = self.floats(name, x)

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.layer}: {message}")

    def array(self, name: str, value: Any) -> Array:
        return check_array(self.layer, name, value)

    def floats(self, name: str, value: Any) -> Array:
        array = self.array(name, value)
        if not jnp.issubdtype(array.dtype, jnp.inexact if self.allow_complex else jnp.floating):
            raise TypeError(
                f"{self.layer}: {name} has dtype {array.dtype}, but must be real floating point. "
                f"Convert it, for example with {name}.astype('float32')."
            )
        return array

    def axes(self, name: str, value: AxesLike) -> Axes:
        """Non-negative and in ascending order."""
        axes, rank = check_integers(self.layer, name, value), self.x.ndim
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

    def _no_more_complex(self, name: str, value: Any) -> Array:
        array = self.array(name, value)
        if jnp.iscomplexobj(array) and not jnp.iscomplexobj(self.x):
            raise TypeError(f"{self.layer}: {name} has dtype {array.dtype}, but must be real.")
        return array

    def like_x(self, name: str, value: Any) -> Array:
        """An array of the shape of `x`."""
        array = self.floats(name, self._no_more_complex(name, value))
        if array.shape != self.x.shape:
            raise self.error(
                f"{name} has shape {array.shape}, but must have x's shape {self.x.shape}. "
                "Nothing is broadcast."
            )
        return array

    def per_feature(self, name: str, value: Any, features: Axes, option: str = "axis") -> Array:
        """An array of exactly the features' shape."""
        array, shape = self._no_more_complex(name, value), self.x.shape
        expected = tuple(shape[axis] for axis in features)
        if array.shape == expected:
            return array
        fits = [axis for axis, n in enumerate(shape) if array.shape == (n,)]
        if not fits or not features:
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

    def parameter(self, name: str, value: Any, features: Axes) -> Array:
        """An array of the features' shape, or of the rank of `x` and full on the features."""
        array, shape = self._no_more_complex(name, value), self.x.shape
        exact = tuple(shape[axis] for axis in features)
        if array.shape == exact or array.ndim <= min(len(features), len(shape) - 1):
            return self.per_feature(name, array, features)
        if array.ndim != len(shape) or any(
            size != n and (size != 1 or axis in features)
            for axis, (size, n) in enumerate(zip(array.shape, shape, strict=True))
        ):
            shared = tuple(n if axis in features else 1 for axis, n in enumerate(shape))
            raise self.error(
                f"{name} has shape {array.shape}, but must have the features' shape {exact}, or "
                f"the shape {shared} with any 1 replaced by the size of x {shape} on that axis."
            )
        return array

    def mask(self, value: ArrayLike, *, counts: bool = True) -> Array:
        """Boolean and of the rank of `x`. `counts` is as for `is_no_mask`."""
        mask, shape = self.array("mask", value), self.x.shape
        padded = (1,) * (len(shape) - mask.ndim) + mask.shape
        if mask.ndim > len(shape) or any(
            m not in (1, n) for m, n in zip(padded, shape, strict=True)
        ):
            raise self.error(
                f"mask has shape {mask.shape}, which does not broadcast to x's shape {shape}. "
                "Give it size 1 on the axes that it does not span, as in mask[..., None]."
            )
        if mask.dtype != bool and is_concrete(value):
            with jax.ensure_compile_time_eval():
                if is_no_mask(jnp.asarray(value), counts=counts):
                    raise self.error(
                        "mask has negative, fractional or infinite values, or weights above 1, but "
                        "must be true or 1 for valid values and false or 0 for padding. For an "
                        "additive mask, in which 0 is valid, pass mask == 0. Weights are not "
                        "supported: to count each value once, pass mask > 0."
                    )
        return mask.astype(bool).reshape(padded)

    def dtype(self, value: DTypeLike | None) -> np.dtype:
        """The dtype of `y`."""
        if value is None:
            return self.x.dtype
        return check_dtype(self.layer, value, allow_complex=jnp.iscomplexobj(self.x))

    def activation(self, value: Activation | None) -> Activation | None:
        if not isinstance(value, str | None) or value not in ACTIVATIONS:
            raise self.error(f"activation is {value!r}, but must be None, 'relu' or 'silu'.")
        return value

    def sync(self, axis_name: Hashable | None, groups: IndexGroups | None) -> Sync | None:
        if axis_name is None:
            if groups is not None:
                raise self.error(
                    "axis_index_groups has no effect without an axis_name. Pass the name of the "
                    "mapped axis too, or leave the groups out."
                )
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
        if not isinstance(groups, Iterable) or not all(isinstance(g, Iterable) for g in groups):
            raise TypeError(
                f"{self.layer}: axis_index_groups is {groups!r}, but must be a list of lists of "
                "shard indices, such as [[0, 1], [2, 3]]."
            )
        members = tuple(check_integers(self.layer, "axis_index_groups", g) for g in groups)
        if sorted(shard for group in members for shard in group) != shards:
            raise self.error(
                f"axis_index_groups is {groups}, but must name each of the {len(shards)} shards "
                f"of {axis_name!r} exactly once."
            )
        return Sync(names, tuple(group for group in members if group) or ((),))
