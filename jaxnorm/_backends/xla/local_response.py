"""Local response normalization and its gradient."""

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends.spec import WindowSpec, working_dtype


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
    x, dy = lax.optimization_barrier((x, dy))  # or XLA would store the forward pass's `u`
    wide = x.astype(working_dtype(x.dtype))
    u, factor = _response(spec, wide)
    direct = dy.astype(wide.dtype) * factor
    neighbours = _window_sum(direct * wide / u, spec.axis, spec.after, spec.before)
    return ((direct - 2 * spec.alpha * spec.beta * wide * neighbours).astype(x.dtype),)
