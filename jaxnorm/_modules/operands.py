"""Flax's dtype conventions, and how a module hands its variables to the shared code."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Shape, working_dtype
from jaxnorm._core.checks import AxesLike, Checker, ComplexInput


class Operands(NamedTuple):
    x: Array
    scale: Array | None
    bias: Array | None
    dtype: Any  # of y


class Store(Protocol):
    """One layer's variables, for the length of a call. `shape` is always the features'."""

    layer: Any
    initializing: bool

    def operands(self, x: Array, shape: Shape, residual: Array | None = None) -> Operands:
        """`x` and the parameters, converted as this API's layers convert them."""

    def moments(self, shape: Shape) -> tuple[Array, Array]:
        """The running mean and variance."""

    def read(self, name: str) -> Array | None:
        """A counter, if the layer has it."""

    def write(self, name: str, value: Array) -> None:
        """Stores a statistic or a counter, adding it if need be."""

    def writable(self, name: str) -> bool:
        """Whether the caller lets `name` change."""


def feature_shape(layer: Any, x: Array, axis: AxesLike, option: str = "axis") -> Shape:
    check = Checker(type(layer).__name__, ComplexInput(x))  # any dtype will do here
    return tuple(x.shape[i] for i in check.axes(option, axis))


def output_dtype(dtype: Any, *arrays: Array | None) -> Any:
    """`dtype` if it is given, or else the inexact dtype that `arrays` promote to."""
    if dtype is not None:
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise ValueError(f"dtype is {jnp.dtype(dtype)}, but must be floating point or complex.")
        return jax.dtypes.canonicalize_dtype(dtype)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(array for array in arrays if array is not None))
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.dtype(jnp.float32)


def as_input(x: Array, dtype: Any) -> Any:
    """`x` as the functions take it, for a result of `dtype`. Real floats pass unconverted."""
    if jnp.iscomplexobj(x):
        return ComplexInput(x)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return ComplexInput(x.astype(dtype))
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(working_dtype(dtype))


def as_array(layer: Any, x: ArrayLike, name: str = "x") -> Array:
    try:
        return jnp.asarray(x)
    except (TypeError, ValueError) as error:
        message = f"{type(layer).__name__}: {name} is a {type(x).__name__}, but must be an array."
        raise TypeError(message) from error
