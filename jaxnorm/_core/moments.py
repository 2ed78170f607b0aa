"""The mean and variance of a set of values, and of a union of such sets."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Moments(NamedTuple):
    """Arrays of one shape. Where the count is 0, the mean is 0 and the variance 1."""

    size: Array  # how many values
    mean: Array
    var: Array  # biased


Total = Callable[[Array], Array]  # sums over the sets. Its result broadcasts against its argument


def weighted_mean(values: Array, sizes: Array, total: Total) -> Array:
    """Refined once, so that the weights' rounding is not multiplied by a large mean."""
    weights = (sizes / jnp.maximum(total(sizes), 1)).astype(values.dtype)
    rough = total(weights * values)
    return rough + total(weights * (values - rough))


def pool_by(parts: Moments, total: Total) -> Moments:
    """The moments of the union of the sets that `total` sums over."""
    size, mean = total(parts.size), weighted_mean(parts.mean, parts.size, total)
    gap = jnp.where(parts.size > 0, parts.mean - mean, 0)
    var = weighted_mean(parts.var + (gap * gap.conj()).real, parts.size, total)
    return Moments(size, mean, jnp.where(size > 0, var, 1))


def along(axis: int) -> Total:
    return partial(jnp.sum, axis=axis, keepdims=True)


def pool(parts: Moments, axis: int) -> Moments:
    """The moments of the union of the sets that lie along `axis`."""
    return Moments(*(part.squeeze(axis) for part in pool_by(parts, along(axis))))
