"""Sums that go on absorbing steps which are far below their last bit."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends.xla.tuning import barrier
from jaxnorm._backends.xla.values import widen

_GOLDEN_RATIO = 0x9E3779B9  # its fraction, times 2**32. Its multiples fill an interval evenly


class Total(NamedTuple):
    """A number in two parts. In float32 they hold 48 bits."""

    value: Array
    remainder: Array  # what rounding left out of the value


def exact_sum(a: Array, b: Array) -> Total:
    """Knuth's two-sum. The barrier keeps XLA from simplifying the remainder to zero."""
    value = barrier(a + b)
    b_part = value - a
    return Total(value, (a - (value - b_part)) + (b - b_part))


def add(total: Total, step: Array) -> Total:
    value, lost = exact_sum(total.value, step)
    return exact_sum(value, total.remainder + lost)


def add_integer(total: Total, step: Array) -> Total:
    """Exact for any uint32, which goes in two pieces that float32 holds."""
    low = step % 2**16
    dtype = total.value.dtype
    return add(add(total, (step - low).astype(dtype)), low.astype(dtype))


def narrowed(total: Total, dtype: Any) -> Total:
    """The same number, as nearly as two parts of `dtype` hold it."""
    if total.value.dtype == dtype:
        return total
    value = barrier(total.value.astype(dtype))
    rest = (total.value - widen(value, total.value.dtype)) + total.remainder
    return Total(value, rest.astype(dtype))


def next_toward(value: Array, direction: Array) -> Array:
    """The neighbouring number of the dtype of `value`, on the side that the sign names."""
    end = jnp.where(direction > 0, jnp.inf, -jnp.inf).astype(value.dtype)
    return lax.nextafter(*jnp.broadcast_arrays(value, end))


def dithered(total: Total, dtype: Any, turn: Array) -> Array:
    """`total` in one part, for a state that has no room for a remainder.

    Rounding to the nearest number would drop every small step. Instead, a remainder that is a
    tenth of the way to the next number moves the value there on every tenth `turn`.
    """
    wide, value = total.value.dtype, narrowed(total, dtype).value
    rest = (total.value - widen(value, wide)) + total.remainder
    other = next_toward(value, rest)
    share = (turn.astype(jnp.uint32) * jnp.uint32(_GOLDEN_RATIO)).astype(wide) / 2.0**32
    gap = jnp.abs(widen(other, wide) - widen(value, wide))
    return jnp.where(jnp.abs(rest) > share * gap, other, value)
