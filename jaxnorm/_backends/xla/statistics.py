"""Sums over the reduced axes, and the mean and variance."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends.spec import Axes, Shape, Spec, working_dtype

# Variance is taken in one pass, about the mean of at least 1/64 of the values. That pilot lies
# within sqrt(64) deviations of the mean whatever the data, so at most 6 bits cancel.
_PILOT_SHARE = 64


# A first stage of summing takes at least _STAGE_LENGTH values, so that its results are small
# beside x. It takes more if it would still have _STAGE_RESULTS results, enough to occupy a GPU.
_STAGE_LENGTH = 32
_STAGE_RESULTS = 65536


def count(spec: Spec, x: Array, mask: Array | None = None) -> Array:
    """The number of values behind each statistic."""
    dtype = jnp.finfo(working_dtype(x.dtype, spec.dtype)).dtype
    if mask is None:
        total = jnp.asarray(math.prod(x.shape[axis] for axis in spec.reduced), dtype)
    else:
        repeats = math.prod(x.shape[axis] for axis in spec.reduced if mask.shape[axis] == 1)
        total = jnp.sum(mask, spec.reduced, dtype, keepdims=True) * jnp.asarray(repeats, dtype)
    return jnp.broadcast_to(total, spec.stats_shape(x.shape))


def _batch_axis(spec: Spec, x: Array) -> int | None:
    """The axis that meshes usually split. Those of `vmap` and of ghost batches come before it."""
    return next((axis for axis in range(x.ndim) if axis not in spec.features), None)


def _first_stage(shape: Shape, axes: Axes) -> tuple[int, int] | None:
    """Where a first stage starts: one of `axes`, and the number of runs to cut it into."""
    size = math.prod(shape)
    longest = size // _STAGE_RESULTS if isinstance(size, int) else 0
    best, length, later = None, 0, 1
    for axis in reversed(axes):
        if not isinstance(shape[axis], int) or shape[axis] == 0:
            break
        # Where the axis allows, runs come in multiples of 8, so that a mesh can still split it.
        for runs in (*(math.gcd(shape[axis], 2**n) for n in range(16, 2, -1)), 1):
            candidate = later * shape[axis] // runs
            if length >= _STAGE_LENGTH and candidate > longest:
                return best
            best, length = (axis, runs), candidate
        later *= shape[axis]
    return best


def sum_by_feature(spec: Spec, values: Array) -> Array:
    """Sums over the reduced axes that are not features: one pass serves statistics and parameters.

    With channels last, a single sum has too few results to occupy a GPU. XLA then writes `values`
    out in float32 rather than compute them inside it. So the sum is taken in two stages, with a
    barrier to stop XLA from joining them again.
    """
    shape = values.shape
    axes = tuple(axis for axis in spec.reduced if axis not in spec.features)
    # The batch waits for the second stage, or a mesh would have to exchange the first's results.
    early = tuple(axis for axis in axes if axis != _batch_axis(spec, values))
    if values.ndim - 1 not in axes and (stage := _first_stage(shape, early)):
        start, runs = stage
        cut = values.reshape(*shape[:start], runs, shape[start] // runs, *shape[start + 1 :])
        summed = jnp.sum(cut, [axis + 1 for axis in early if axis >= start], keepdims=True)
        values = lax.optimization_barrier(summed.squeeze(start + 1))
    return jnp.sum(values, axes, keepdims=True)


def _average(spec: Spec, values: Array, mask: Array | None) -> Array:
    divisor = jnp.maximum(count(spec, values, mask), 1).astype(values.dtype)
    values = values if mask is None else jnp.where(mask, values, 0)
    return jnp.sum(sum_by_feature(spec, values), spec.reduced, keepdims=True) / divisor


def _abs_square(values: Array) -> Array:
    return (values * values.conj()).real


def sample(spec: Spec, x: Array, mask: Array | None) -> Array:
    """The corner of `x` whose mean is the pilot."""
    share = 1 if mask is not None else _PILOT_SHARE  # a corner might be all padding
    for axis in spec.reduced:
        size = x.shape[axis]
        # A slice of the batch would move examples between devices.
        if axis != _batch_axis(spec, x) and isinstance(size, int) and size > 1:
            kept = math.ceil(size / share)
            x = lax.slice_in_dim(x, 0, kept, axis=axis)
            share = share * kept // size
    return x


def moments_about(spec: Spec, x: Array, corner: Array, mask: Array | None) -> tuple[Array, Array]:
    """`moments`, given the `sample` of `x`."""
    x = x.astype(working_dtype(x.dtype, spec.dtype))
    if spec.center:
        # The moments do not depend on the pilot, hence no gradient.
        pilot = lax.stop_gradient(_average(spec, corner.astype(x.dtype), mask))
        offset = _average(spec, x - pilot, mask)
        var = _average(spec, _abs_square(x - pilot), mask) - _abs_square(offset)
        mean, var = pilot + offset, jnp.where(var < 0, 0, var)
    else:
        var = _average(spec, _abs_square(x), mask)
        mean = jnp.zeros_like(var, x.dtype)
    return mean, jnp.where(count(spec, x, mask) > 0, var, 1)


def moments(spec: Spec, x: Array, mask: Array | None = None) -> tuple[Array, Array]:
    """Mean and biased variance; 0 and 1 where there is nothing to average."""
    return moments_about(spec, x, sample(spec, x, mask), mask)
