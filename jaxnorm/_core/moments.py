"""The mean and variance of a set of values, and of a union of such sets."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Moments(NamedTuple):
    """Arrays of one shape. Where the count is 0, the mean is 0 and the variance 1."""

    size: Array  # how many values
    mean: Array
    var: Array  # biased


def weighted_mean(values: Array, sizes: Array, axis: int) -> Array:
    """Refined once, so that the weights' rounding is not multiplied by a large mean."""
    weights = (sizes / jnp.maximum(sizes.sum(axis, keepdims=True), 1)).astype(values.dtype)
    rough = jnp.sum(weights * values, axis, keepdims=True)
    return jnp.squeeze(rough, axis) + jnp.sum(weights * (values - rough), axis)


def pool(parts: Moments, axis: int) -> Moments:
    """The moments of the union of the sets that lie along `axis`."""
    size = parts.size.sum(axis)
    mean = weighted_mean(parts.mean, parts.size, axis)
    gap = jnp.where(parts.size > 0, parts.mean - jnp.expand_dims(mean, axis), 0)
    var = weighted_mean(parts.var + (gap * gap.conj()).real, parts.size, axis)
    return Moments(size, mean, jnp.where(size > 0, var, 1))
