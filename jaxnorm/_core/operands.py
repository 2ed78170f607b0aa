"""Brings checked arguments into the form that a `Spec` describes."""

import math

import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.spec import Spec, working_dtype


def spread(spec: Spec, x: Array, per_feature: Array | None) -> Array | None:
    """An array of the features' shape, in the rank of `x` and the working dtype."""
    if per_feature is None:
        return None
    dtype = working_dtype(x.dtype, spec.dtype)
    return per_feature.astype(dtype).reshape(spec.params_shape(x.shape))


def clean_padding(x: Array, mask: Array | None) -> Array:
    """Zeroes padding that is NaN, infinite or too large to square.

    Other padding is normalized like any value. This kind would turn even a zero cotangent into
    NaN, in this layer or in the next.
    """
    if mask is None:
        return x
    wide = working_dtype(x.dtype)
    harmless = jnp.abs(x.astype(wide)) < math.sqrt(jnp.finfo(wide).max)
    return jnp.where(mask | harmless, x, jnp.zeros((), x.dtype))


def clean_overflow(y: Array, mask: Array | None) -> Array:
    """Zeroes padding that was harmless in `x`, but that normalizes to more than float16 holds."""
    return clean_padding(y, mask) if y.dtype == jnp.float16 else y


def split_axis(array: Array, axis: int, outer: int, inner: int) -> Array:
    """Splits `axis` in two. An axis of size 1, which broadcasts, becomes two of size 1."""
    sizes = (1, 1) if array.shape[axis] == 1 else (outer, inner)
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])
