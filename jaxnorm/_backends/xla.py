"""Every operation in jax.numpy. This backend serves every call on every platform.

With `h = (x - mean) * rstd` and `g = dy * scale`:

    y = h * scale + bias
    dx = rstd * (g - mean(g) - h * mean(g * h))
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends.spec import Spec, WindowSpec, working_dtype

# Variance is taken in one pass, about the mean of at least 1/64 of the values. That pilot lies
# within sqrt(64) deviations of the mean whatever the data, so at most 6 bits cancel.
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


def _average(spec: Spec, values: Array, mask: Array | None) -> Array:
    divisor = jnp.maximum(count(spec, values, mask), 1).astype(values.dtype)
    return jnp.sum(values, spec.reduced, keepdims=True, where=mask) / divisor


def _abs_square(values: Array) -> Array:
    return (values * values.conj()).real


def _pilot(spec: Spec, x: Array, mask: Array | None) -> Array:
    """A cheap estimate of the mean. The moments do not depend on it, hence no gradient."""
    share = 1 if mask is not None else _PILOT_SHARE  # a sample might be all padding
    for axis in spec.reduced:
        size = x.shape[axis]
        # Axis 0 is the one that meshes split, and slicing it would move data between devices.
        if axis > 0 and isinstance(size, int) and size > 1:
            kept = math.ceil(size / share)
            x = lax.slice_in_dim(x, 0, kept, axis=axis)
            share = share * kept // size
    return lax.stop_gradient(_average(spec, x, mask))


def moments(spec: Spec, x: Array, mask: Array | None = None) -> tuple[Array, Array]:
    """Mean and biased variance; 0 and 1 where there is nothing to average."""
    x = x.astype(working_dtype(x.dtype, spec.dtype))
    if spec.center:
        pilot = _pilot(spec, x, mask)
        offset = _average(spec, x - pilot, mask)
        var = _average(spec, _abs_square(x - pilot), mask) - _abs_square(offset)
        mean, var = pilot + offset, jnp.where(var < 0, 0, var)
    else:
        var = _average(spec, _abs_square(x), mask)
        mean = jnp.zeros_like(var, x.dtype)
    return mean, jnp.where(count(spec, x, mask) > 0, var, 1)


def _standardize(spec: Spec, x: Array, mean: Array, var: Array) -> tuple[Array, Array]:
    """`h` and `rstd`."""
    x = x.astype(mean.dtype)
    rstd = lax.rsqrt(var + spec.epsilon).astype(mean.dtype)
    return (x - mean if spec.center else x) * rstd, rstd


def _affine(h: Array, scale: Array | None, bias: Array | None) -> Array:
    h = h if scale is None else h * scale
    return h if bias is None else h + bias


def apply(
    spec: Spec,
    x: Array,
    mean: Array,
    var: Array,
    scale: Array | None = None,
    bias: Array | None = None,
) -> tuple[Array]:
    """`y`, from given statistics."""
    z = _affine(_standardize(spec, x, mean, var)[0], scale, bias)
    if spec.activation is not None:
        z = {"relu": jax.nn.relu, "silu": jax.nn.silu}[spec.activation](z)
    return (z.astype(spec.dtype),)


def forward(
    spec: Spec,
    x: Array,
    residual: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
) -> tuple[Array, ...]:
    """`y`, the mean and the variance, and then `x + residual` if there is a residual."""
    total = x if residual is None else x + residual
    mean, var = moments(spec, total, mask)
    (y,) = apply(spec, total, mean, var, scale, bias)
    return (y, mean, var) if residual is None else (y, mean, var, total)


def _before_activation(
    spec: Spec, h: Array, dy: Array, scale: Array | None, bias: Array | None
) -> Array:
    """The cotangent of `h * scale + bias`, which is recomputed rather than saved."""
    dy = dy.astype(h.dtype)
    if spec.activation is None:
        return dy
    z = _affine(h, scale, bias)
    if spec.activation == "relu":
        return jnp.where(z > 0, dy, 0)
    gate = jax.nn.sigmoid(z)
    return dy * gate * (1 + z * (1 - gate))


def sums(
    spec: Spec,
    x: Array,
    dy: Array,
    mean: Array,
    var: Array,
    scale: Array | None = None,
    bias: Array | None = None,
) -> tuple[Array, Array, Array, Array]:
    """`sum(g)` and `sum(g * h)` for each statistic, then `dscale` and `dbias`.

    Padding is summed too: its outputs depend on the statistics like any other.
    """
    h, _ = _standardize(spec, x, mean, var)
    dz = _before_activation(spec, h, dy, scale, bias)
    shared = tuple(axis for axis in range(x.ndim) if axis not in spec.features)
    # Over these axes both the statistics and the parameters are constant, so one pass serves both.
    common = tuple(axis for axis in shared if axis in spec.reduced)
    dz, dzh = (jnp.sum(v, common, keepdims=True) for v in (dz, dz * h))
    sum_g, sum_gh = (
        jnp.sum(_affine(v, scale, None), spec.reduced, keepdims=True) for v in (dz, dzh)
    )
    return sum_g, sum_gh, jnp.sum(dzh, shared, keepdims=True), jnp.sum(dz, shared, keepdims=True)


def input_grad(
    spec: Spec,
    x: Array,
    dy: Array,
    mean: Array,
    var: Array,
    mean_g: Array,
    mean_gh: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    dtotal: Array | None = None,
) -> tuple[Array]:
    """`dx`, from given means of `g` and `g * h`. `dtotal` is added to it."""
    h, rstd = _standardize(spec, x, mean, var)
    g = _affine(_before_activation(spec, h, dy, scale, bias), scale, None)
    through_stats = h * mean_gh + mean_g if spec.center else h * mean_gh
    if mask is not None:
        through_stats = jnp.where(mask, through_stats, 0)
    dx = rstd * (g - through_stats)
    if dtotal is not None:
        dx += dtotal.astype(dx.dtype)
    return (dx.astype(x.dtype),)


def backward(
    spec: Spec,
    x: Array,
    dy: Array,
    mean: Array,
    var: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    dtotal: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`dx`, `dscale` and `dbias`. After a residual, `x` is the total and `dtotal` its cotangent."""
    sum_g, sum_gh, dscale, dbias = sums(spec, x, dy, mean, var, scale, bias)
    m = jnp.maximum(count(spec, x, mask), 1)
    (dx,) = input_grad(spec, x, dy, mean, var, sum_g / m, sum_gh / m, scale, bias, mask, dtotal)
    return dx, dscale, dbias


def _window_sum(values: Array, axis: int, before: int, after: int) -> Array:
    # Each window is summed afresh: a sliding sum loses everything after one large value.
    padding = [(0, 0)] * values.ndim
    padding[axis] = (before, after)
    padded, size = jnp.pad(values, padding), values.shape[axis]
    shifts = [lax.slice_in_dim(padded, i, i + size, axis=axis) for i in range(before + after + 1)]
    return sum(shifts[1:], shifts[0])


def _response(spec: WindowSpec, x: Array) -> tuple[Array, Array]:
    """`u = k + alpha * (sum of squares)` and `u ** -beta`."""
    u = spec.k + spec.alpha * _window_sum(x * x, spec.axis, spec.before, spec.after)
    if spec.beta == 0.75:  # the usual value: two roots cost far less than a power
        root = lax.rsqrt(u)
        return u, root * jnp.sqrt(root)
    return u, u**-spec.beta


def lrn_forward(spec: WindowSpec, x: Array) -> tuple[Array]:
    """`y = x * u ** -beta`."""
    wide = x.astype(working_dtype(x.dtype))
    return ((wide * _response(spec, wide)[1]).astype(x.dtype),)


def lrn_backward(spec: WindowSpec, x: Array, dy: Array) -> tuple[Array]:
    """`dx = dy * u ** -beta - 2 * alpha * beta * x * (mirrored window sum of y * dy / u)`."""
    wide = x.astype(working_dtype(x.dtype))
    u, factor = _response(spec, wide)
    direct = dy.astype(wide.dtype) * factor
    neighbours = _window_sum(direct * wide / u, spec.axis, spec.after, spec.before)
    return ((direct - 2 * spec.alpha * spec.beta * wide * neighbours).astype(x.dtype),)
