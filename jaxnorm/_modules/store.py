"""How a module hands its variables to the shared code, and Flax's dtype conventions."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Shape, promoted, working_dtype
from jaxnorm._core.checks import AxesLike, Checker, check_array, without_wrapping

Operands = tuple[Array, Array | None, Array | None, Any]  # x, scale, bias and the dtype of y


class Store(Protocol):
    """One layer's variables, for the length of a call. `shape` is always the features'."""

    layer: Any
    initializing: bool

    def operands(self, x: Array, shape: Shape, others: Sequence[Array | None]) -> Operands:
        """`x` and the parameters. The `others` are the call's arrays with a say in the dtype."""

    def moments(self, shape: Shape, dtype: Any) -> tuple[Array, Array]:
        """The running mean and variance. If they are created now, they have this `dtype`."""

    def starts_from_defaults(self) -> bool:
        """Whether a count of 0 goes with mean 0 and variance 1, unless something was loaded."""

    def read(self, name: str) -> Array | None:
        """A counter, if the layer has it."""

    def write(self, name: str, value: Array) -> None:
        """Stores a statistic or a counter, adding it if need be."""

    def writable(self, name: str) -> bool:
        """Whether the caller lets `name` change."""


def as_inexact(x: Array, dtype: Any = jnp.float32) -> Array:
    """Integers become floats, wide enough for a result of `dtype`."""
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(working_dtype(dtype))


def feature_shape(layer: Any, x: Array, axis: AxesLike, option: str = "axis") -> Shape:
    check = Checker(type(layer).__name__, as_inexact(x), allow_complex=True)
    return tuple(x.shape[i] for i in check.axes(option, axis))


def output_dtype(dtype: Any, *arrays: Array | None) -> Any:
    """`dtype` if it is given, or else the inexact dtype that `arrays` promote to."""
    if dtype is not None:
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise ValueError(f"dtype is {jnp.dtype(dtype)}, but must be floating point or complex.")
        return jax.dtypes.canonicalize_dtype(dtype)
    dtype = promoted(*(array for array in arrays if array is not None))
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.dtype(jnp.float32)


def checker(function: str, x: Array, dtype: Any) -> Checker:
    """For a result of `dtype`. Unlike the functions, modules take integers and complex `x`."""
    if jnp.issubdtype(dtype, jnp.complexfloating) and not jnp.iscomplexobj(x):
        x = x.astype(dtype)
    return Checker(function, as_inexact(x, dtype), allow_complex=True)


def as_array(layer: Any, x: ArrayLike, name: str = "x") -> Array:
    return check_array(type(layer).__name__, name, without_wrapping(x))


def as_addend(layer: Any, x: Array, value: ArrayLike | None, name: str) -> Array | None:
    """An optional array of the call. Integers take the dtype that a sum with `x` would have."""
    if value is None:
        return None
    array = as_array(layer, value, name)
    is_inexact = jnp.issubdtype(array.dtype, jnp.inexact)
    return array if is_inexact else array.astype(output_dtype(None, x, array))
