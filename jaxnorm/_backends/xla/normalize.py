"""Normalization by mean and variance, and its gradient.

With `h = (x - mean) * rstd` and `g = dy * scale`:

    y = h * scale + bias
    dx = rstd * (g - mean(g) - h * mean(g * h))

Each pass recomputes `h` from `x`. Left to itself, XLA would notice the repetition and store `h`
or the activation's slope instead, which costs more. So each pass of the gradient takes its own
copy of the statistics from behind an `optimization_barrier`.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends.spec import Spec
from jaxnorm._backends.xla.statistics import count, moments_about, sample, sum_by_feature


def _rstd(spec: Spec, mean: Array, var: Array) -> Array:
    return lax.rsqrt(var + spec.epsilon).astype(mean.dtype)


def _standardize(spec: Spec, x: Array, mean: Array, rstd: Array) -> Array:
    """`h`."""
    x = x.astype(mean.dtype)
    return (x - mean if spec.center else x) * rstd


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
    z = _affine(_standardize(spec, x, mean, _rstd(spec, mean, var)), scale, bias)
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
    total, corner = x, sample(spec, x, mask)
    if residual is not None:
        # The pilot does not wait for the total, so the pass that writes it can also sum it.
        total, corner = x + residual, corner + sample(spec, residual, mask)
    mean, var = moments_about(spec, total, corner, mask)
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

    def terms(mean: Array, rstd: Array) -> tuple[Array, Array]:
        h = _standardize(spec, x, mean, rstd)
        dz = _before_activation(spec, h, dy, scale, bias)
        # This rounds nothing. It keeps the product out of the library call that sums it on the
        # CPU, which in jaxlib 0.10 can be tens of times slower with the product than without.
        bits = jnp.finfo(h.dtype)
        return dz, lax.reduce_precision(dz * h, bits.nexp, bits.nmant)

    own, spare = lax.optimization_barrier([(mean, _rstd(spec, mean, var))] * 2)
    dz, dzh = terms(*own)
    if spec.activation == "relu":  # XLA would store a mask that both sums used
        _, dzh = terms(*spare)
    dz, dzh = sum_by_feature(spec, dz), sum_by_feature(spec, dzh)
    sum_g, sum_gh = (
        jnp.sum(_affine(v, scale, None), spec.reduced, keepdims=True) for v in (dz, dzh)
    )
    shared = tuple(axis for axis in range(x.ndim) if axis not in spec.features)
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
    mean, rstd, mean_gh = lax.optimization_barrier((mean, _rstd(spec, mean, var), mean_gh))
    h = _standardize(spec, x, mean, rstd)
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
