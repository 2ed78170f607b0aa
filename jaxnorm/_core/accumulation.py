"""Totals that keep absorbing steps far below their last bit.

Each is a rounded value, and the remainder that the rounding left out. In float32 the two hold 48
bits.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.xla.tuning import barrier
from jaxnorm._core.moments import Moments, pool


class Total(NamedTuple):
    value: Array
    remainder: Array


def _exact_sum(a: Array, b: Array) -> Total:
    """Knuth's two-sum. The barrier keeps XLA from simplifying the remainder to zero."""
    value = barrier(a + b)
    b_part = value - a
    return Total(value, (a - (value - b_part)) + (b - b_part))


def add(total: Total, step: Array) -> Total:
    value, lost = _exact_sum(total.value, step)
    return _exact_sum(value, total.remainder + lost)


def add_integer(total: Total, step: Array) -> Total:
    """Exact for any uint32, which goes in two pieces that float32 holds."""
    low = step % 2**16
    dtype = total.value.dtype
    return add(add(total, (step - low).astype(dtype)), low.astype(dtype))


def absorb(size: Array, mean: Total, var: Total, batch: Moments) -> tuple[Total, Total]:
    """The mean and variance of `size` values and a batch together.

    Pooling is unchanged by an offset to all means, or to all variances. Measured from the larger
    set's, it gives the small steps to add to those, with nothing rounded away.
    """
    sizes = jnp.stack([jnp.broadcast_to(size, batch.size.shape), batch.size])

    def from_larger(old: Total, value: Array) -> tuple[Total, Array]:
        new = Total(value, jnp.zeros_like(value))
        origin = jax.tree.map(lambda a, b: jnp.where(size >= batch.size, a, b), old, new)
        gaps = [(t.value - origin.value) + (t.remainder - origin.remainder) for t in (old, new)]
        return origin, jnp.stack(gaps)

    (mean, means), (var, variances) = from_larger(mean, batch.mean), from_larger(var, batch.var)
    steps = pool(Moments(sizes, means, variances), axis=0)
    return add(mean, steps.mean), add(var, steps.var)
