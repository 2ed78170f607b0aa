"""Running statistics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxnorm._backends.spec import Axes
from jaxnorm._core.checks import Checker
from jaxnorm._core.options import check_dtype, check_integers


class RunningStats(NamedTuple):
    """What batch norm and batch renorm remember between steps.

    Attributes:
        mean: The running mean, of the features' shape.
        var: The running variance, of the same shape.
        count: The number of batches absorbed: an int32 scalar, which stops at its largest value.
            It may be a float, as after averaging, or have the features' shape, to count each apart.
    """

    mean: Array
    var: Array
    count: Array  # type: ignore[assignment]  # hides tuple.count


def init_stats(shape: int | Sequence[int], dtype: DTypeLike = jnp.float32) -> RunningStats:
    """Fresh running statistics: mean 0, variance 1 and count 0.

    Args:
        shape: The features' shape.
        dtype: The dtype that they keep. Half precision rounds small updates away.
    """
    dtype = check_dtype("init_stats", dtype)
    try:
        mean = jnp.zeros(shape, dtype)
    except (TypeError, ValueError):
        check_integers("init_stats", "shape", shape, low=0)
        raise
    return RunningStats(mean, jnp.ones_like(mean), jnp.zeros((), jnp.int32))


def check_stats(check: Checker, stats: Any, features: Axes, option: str = "axis") -> RunningStats:
    """`stats`, holding JAX arrays."""
    if not isinstance(stats, RunningStats):
        raise TypeError(
            f"{check.layer}: stats is a {type(stats).__name__}, but must be a RunningStats. "
            "Make one with init_stats(shape) or RunningStats(mean, var, count)."
        )
    mean, var = (
        check.per_feature(name, check.floats(name, value), features, option)
        for name, value in (("stats.mean", stats.mean), ("stats.var", stats.var))
    )
    count = check.array("stats.count", stats.count)
    is_real = any(jnp.issubdtype(count.dtype, kind) for kind in (jnp.integer, jnp.floating))
    if not is_real or count.shape not in ((), var.shape):
        raise check.error(
            f"stats.count has shape {count.shape} and dtype {count.dtype}, but must be an integer "
            f"or a float: a scalar, or of the features' shape {var.shape}."
        )
    return RunningStats(mean, var, count)
