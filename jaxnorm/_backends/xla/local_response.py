"""Local response normalization and its gradient.

u = k + alpha * (window sum of x ** 2)
y = x * u ** -beta
dx = dy * u ** -beta - 2 * alpha * beta * x * (mirrored window sum of dy * y / u)
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends.spec import Arrays, WindowSpec, working_dtype
from jaxnorm._backends.xla.tuning import barrier
from jaxnorm._backends.xla.values import nan_where, unless_flushed, widen

# Shifted copies fuse best, but each one adds to the time that compiling takes.
_MOST_SHIFTS = 16
# A position's values are scaled by at most this, so that a small `k` beside a large `u` survives.
_MOST_SCALING = 2.0**55
# From this `x` on, `dy * y / u` could underflow although `x` times it does not. So those terms
# are boosted, and summed apart.
_LARGE, _BOOST = 2.0**20, 2.0**64


def _window_sum(
    axis: int, before: int, after: int, term: Callable[..., Array], *arrays: Array
) -> Array:
    """The sum of `term(*arrays)` over each window. That must be 0 for zeros."""
    # Each window is summed afresh: a sliding sum loses everything after one large value.
    padding = [(before, after) if i == axis else (0, 0) for i in range(arrays[0].ndim)]
    window = [low + 1 + high for low, high in padding]
    if window[axis] > _MOST_SHIFTS:
        return lax.reduce_window(term(*arrays), 0.0, lax.add, window, [1] * len(window), padding)
    # Shifting first leaves XLA no intermediate array that it might want to store.
    padded, channels = [jnp.pad(array, padding) for array in arrays], arrays[0].shape[axis]
    terms = [
        term(*(lax.slice_in_dim(array, i, i + channels, axis=axis) for array in padded))
        for i in range(window[axis])
    ]
    return sum(terms[1:], terms[0])


def _squares(spec: WindowSpec, x: Array) -> Array:
    return spec.alpha * _window_sum(spec.axis, spec.before, spec.after, lambda x: x * x, x)


def _response(spec: WindowSpec, x: Array) -> tuple[Array, Array]:
    """`u` and `u ** -beta`, which is NaN if it left the dtype's range."""
    u = unless_flushed(_squares(spec, x), spec.k)
    if spec.beta == 0.75:  # the usual value: two roots cost far less than a power
        root = lax.rsqrt(u)
        factor = root * jnp.sqrt(root)
    else:
        factor = u**-spec.beta
    return u, nan_where(factor < jnp.finfo(u.dtype).tiny, factor)


def forward(spec: WindowSpec, x: Array) -> Arrays:
    wide = widen(x, working_dtype(x.dtype))
    return {"y": (wide * _response(spec, wide)[1]).astype(x.dtype)}


def differentiable(spec: WindowSpec, x: Array) -> Arrays:
    """`forward`, written so that the derivative that JAX takes of it stays in range."""
    wide = widen(x, working_dtype(x.dtype))
    u, factor = _response(spec, lax.stop_gradient(wide))
    largest = jnp.max(jnp.where(u < math.inf, u, 0), spec.axis, keepdims=True, initial=0)
    unit = jnp.clip(lax.rsqrt(largest), 1 / _MOST_SCALING, _MOST_SCALING)
    one = (spec.k * unit * unit + _squares(spec, wide * unit)) / (u * unit * unit)
    return {"y": (wide * factor * one**-spec.beta).astype(x.dtype)}


def backward(spec: WindowSpec, x: Array, dy: Array) -> Arrays:
    x = barrier(x)  # or XLA would store the forward pass's `u`
    wide = widen(x, working_dtype(x.dtype))
    u, factor = _response(spec, wide)
    direct = dy.astype(wide.dtype) * factor
    shares = direct * (jnp.where(jnp.abs(wide) > _LARGE, wide * _BOOST, wide) / u)

    def neighbours_where(are_large: bool) -> Array:
        def chosen(x: Array, share: Array) -> Array:
            return jnp.where((jnp.abs(x.astype(share.dtype)) > _LARGE) == are_large, share, 0)

        return _window_sum(spec.axis, spec.after, spec.before, chosen, x, shares)

    neighbours = wide * neighbours_where(False) + wide / _BOOST * neighbours_where(True)
    return {"dx": (direct - 2 * spec.alpha * spec.beta * neighbours).astype(x.dtype)}
