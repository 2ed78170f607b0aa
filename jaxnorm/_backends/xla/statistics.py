"""The mean and the variance, in one pass about an estimate of the mean: the pilot."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends.spec import Arrays, Spec, working_dtype
from jaxnorm._backends.xla.tuning import batch_axis, sum_by_feature
from jaxnorm._backends.xla.values import widen

# The pilot is the mean of at least 1/64 of the values. That lies within sqrt(64) deviations of
# the mean whatever the data, so at most 6 bits cancel.
_PILOT_SHARE = 64


def count(spec: Spec, x: Array, mask: Array | None = None) -> Array:
    """The number of values behind each statistic."""
    dtype = jnp.finfo(working_dtype(x.dtype, spec.dtype)).dtype
    if mask is None:
        total = jnp.asarray(math.prod(x.shape[axis] for axis in spec.reduced), dtype)
    else:
        repeats = math.prod(x.shape[axis] for axis in spec.reduced if mask.shape[axis] == 1)
        total = jnp.sum(mask, spec.reduced, dtype, keepdims=True) * jnp.asarray(repeats, dtype)
    return jnp.broadcast_to(total, spec.stats_shape(x.shape))


def sample(spec: Spec, x: Array, mask: Array | None) -> Array:
    """The corner of `x` whose mean is the pilot."""
    share = _PILOT_SHARE
    for axis in spec.reduced:
        size = x.shape[axis]
        # A slice of the batch would move examples between devices. One of an axis that the mask
        # spans might be all padding.
        can_cut = axis != batch_axis(spec, x) and (mask is None or mask.shape[axis] == 1)
        if can_cut and isinstance(size, int) and size > 1:
            kept = math.ceil(size / share)
            x = lax.slice_in_dim(x, 0, kept, axis=axis)
            share = share * kept // size
    return x


def _abs_square(values: Array) -> Array:
    return (values * values.conj()).real


def moments_about(spec: Spec, x: Array, corner: Array, mask: Array | None) -> Arrays:
    """`moments`, given the `sample` of `x`."""

    def valid(values: Array) -> Array:
        return values if mask is None else jnp.where(mask, values, 0)

    def average(values: Array) -> Array:
        divisor = jnp.maximum(count(spec, values, mask), 1).astype(values.dtype)
        return jnp.sum(sum_by_feature(spec, values), spec.reduced, keepdims=True) / divisor

    x = widen(x, working_dtype(x.dtype, spec.dtype))
    if spec.center:
        # The moments do not depend on the pilot, hence no gradient.
        pilot = lax.stop_gradient(average(valid(widen(corner, x.dtype))))
        centred = valid(x - pilot)
        offset = average(centred)
        var = average(_abs_square(centred)) - _abs_square(offset)
        mean, var = pilot + offset, jnp.where(var < 0, 0, var)
    else:
        var = average(_abs_square(valid(x)))
        mean = jnp.zeros_like(var, x.dtype)
    return {"mean": mean, "var": jnp.where(count(spec, x, mask) > 0, var, 1)}


def moments(spec: Spec, x: Array, mask: Array | None = None) -> Arrays:
    """Mean and biased variance; 0 and 1 where there is nothing to average."""
    return moments_about(spec, x, sample(spec, x, mask), mask)
