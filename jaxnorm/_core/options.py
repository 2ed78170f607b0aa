"""Validation of the options that do not depend on `x`. Errors name the cause and the fix."""

import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
    _check_static(layer, name, value, "a Python number")
    return check_scalar(layer, name, value, low)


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
