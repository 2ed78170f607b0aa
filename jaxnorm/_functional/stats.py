"""Running statistics, and how they absorb a batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorm._backends.spec import Axes, working_dtype
from jaxnorm._core.checks import Checker, check_dtype, check_integers, is_concrete
from jaxnorm._core.meshes import on_all_features
from jaxnorm._core.moments import Moments, along, pool, weighted_mean
from jaxnorm._functional.rounding import dithered, exact_sum


class RunningStats(NamedTuple):
    """What batch norm and batch renorm remember between steps.

    Attributes:
        mean: The running mean, of the features' shape.
        var: The running variance, of the same shape.
        count: The number of updates so far: an int32 scalar, which stops at `2**31 - 1`.
            It may also be a float, as after averaging, or hold a count for each feature.
    """

    mean: Array
    var: Array
    count: Array  # type: ignore[assignment]  # hides tuple.count


jax.export.register_namedtuple_serialization(RunningStats, serialized_name="jaxnorm.RunningStats")

# From this count on, the steps of a plain average may be too small for float32.
_LONG_AVERAGE = 256


def init_stats(shape: int | Sequence[int], dtype: DTypeLike = float) -> RunningStats:
    """Fresh running statistics: mean 0, variance 1 and count 0.

    Args:
        shape: The features' shape.
        dtype: The dtype that they keep. By default float32, or float64 in JAX's 64-bit mode.
    """
    dtype = check_dtype("init_stats", dtype)
    try:
        mean = jnp.zeros(shape, dtype)
    except (TypeError, ValueError):
        check_integers("init_stats", "shape", shape, low=0)
        raise
    return RunningStats(mean, jnp.ones_like(mean), jnp.zeros((), jnp.int32))


def check_is_stats(layer: str, stats: Any) -> None:
    if not isinstance(stats, RunningStats):
        raise TypeError(
            f"{layer}: stats is a {type(stats).__name__}, but must be a RunningStats. "
            "Make one with init_stats(shape) or RunningStats(mean, var, count)."
        )


def check_stats(check: Checker, stats: Any, features: Axes) -> RunningStats:
    """`stats`, holding JAX arrays."""
    check_is_stats(check.layer, stats)
    mean, var = (
        check.per_feature(name, check.floats(name, value), features)
        for name, value in (("stats.mean", stats.mean), ("stats.var", stats.var))
    )
    count = check.array("stats.count", stats.count)
    is_real = any(jnp.issubdtype(count.dtype, kind) for kind in (jnp.integer, jnp.floating))
    if not is_real or count.shape not in ((), var.shape):
        raise check.error(
            f"stats.count has shape {count.shape} and dtype {count.dtype}, but must be an integer "
            f"or a float: a scalar, or of the features' shape {var.shape}."
        )
    if jnp.issubdtype(count.dtype, jnp.floating):  # half precision would soon stop counting
        count = count.astype(working_dtype(count.dtype))
    return RunningStats(mean, var, count)


def bessel(size: Array, unbiased: bool) -> Array | float:
    """The factor from the biased variance to the one that is stored."""
    return jnp.maximum(size, 1) / jnp.maximum(size - 1, 1) if unbiased else 1.0


def blend(before: Array, batch: Array, rate: Array | float) -> Array:
    """`before`, moved towards `batch` by the share `rate`."""
    weight = jnp.asarray(rate).astype(batch.dtype)
    # A first fine-tuning step replaces the state, even one that holds NaN. Later ones add a
    # difference, so the rounding of the weight cannot make a steady value drift.
    return jnp.where(weight == 1, batch, before + (batch - before) * weight)


def _moving_average(
    stats: RunningStats, ghosts: Moments, rate: Array | float | None, unbiased: bool
) -> tuple[Array, Array]:
    mean, var = ghosts.mean, ghosts.var * bessel(ghosts.size, unbiased)
    if mean.shape[0] == 1:
        mean, var = mean[0], var[0]
    else:
        mean, var = (weighted_mean(values, ghosts.size, along(0))[0] for values in (mean, var))
    is_plain = rate is None
    weight = 1 / (stats.count.astype(var.dtype) + 1) if rate is None else rate

    def moved(stored: Array, batch: Array) -> Array:
        before, is_half = stored.astype(batch.dtype), stored.dtype.itemsize < 4
        nearest = blend(before, batch, weight).astype(stored.dtype)
        if not (is_half or is_plain) or jnp.iscomplexobj(batch):
            return nearest
        total = exact_sum(before, (batch - before) * jnp.asarray(weight).astype(batch.dtype))
        could_stall = weight < 1 if is_half else stats.count >= _LONG_AVERAGE
        return jnp.where(could_stall, dithered(total, stored.dtype, stats.count), nearest)

    return moved(stats.mean, mean), moved(stats.var, var)


def _pool(old: RunningStats, ghosts: Moments, unbiased: bool) -> tuple[Array, Array]:
    size = old.count.astype(ghosts.size.dtype)
    mean, var = (jnp.where(size > 0, v, 0) for v in (old.mean, old.var / bessel(size, unbiased)))
    parts = jax.tree.map(
        lambda a, b: jnp.concatenate([a[None], b]), Moments(size, mean, var), ghosts
    )
    pooled = pool(parts, axis=0)
    return pooled.mean, pooled.var * bessel(pooled.size, unbiased)


def advance(count: Array, absorbed: Array) -> Array:
    """`count + absorbed`, but a counter that is full stays so."""
    is_integer = jnp.issubdtype(count.dtype, jnp.integer)
    full = np.array((jnp.iinfo if is_integer else jnp.finfo)(count.dtype).max, count.dtype)
    return count + (absorbed & (count < full)).astype(count.dtype)


def _refuse_uneven(layer: str, is_uneven: Any) -> None:
    if is_uneven:
        raise ValueError(
            f"{layer}: mask leaves some features without a value in this batch, and momentum=None "
            "cannot average over batches with one count for all features. Give the count the "
            "features' shape, as in stats._replace(count=jnp.zeros(stats.mean.shape, 'int32'))."
        )


def check_average(check: Checker, stats: RunningStats, mask: Any, reduced: Axes) -> None:
    """Raises while tracing, if it can see that a feature sits out a plain average's batch."""
    if stats.count.shape == () and is_concrete(mask):
        with jax.ensure_compile_time_eval():
            seen = jnp.any(check.mask(mask), reduced)
            _refuse_uneven(check.layer, jnp.any(seen) & ~jnp.all(seen))


def absorb(
    layer: str,
    stats: RunningStats,
    ghosts: Moments,
    rate: Array | float | None,
    *,
    unbiased: bool,
    pooled: bool,
    may_skip: bool,
    uneven: bool,
    unseen: bool,
) -> tuple[RunningStats, Array]:
    """Absorbs one batch, unless it is empty or the result would not be finite.

    Args:
        layer: The function's name, for errors.
        stats: The state before.
        ghosts: The batch's moments, of shape (ghost batches, *features).
        rate: `1 - momentum`, or `None` for a plain average over batches.
        unbiased: Whether the stored variance has Bessel's correction.
        pooled: Whether the statistics are the exact moments of all values. Then `count` has the
            features' shape, and counts values rather than batches.
        may_skip: If false, a result that is not finite is stored too, for the caller to find.
        uneven: Whether some features might have values and others none.
        unseen: Whether other shards might hold other features, without our knowing.

    Returns:
        The state afterwards, and where the batch counts, in the shape of the count.
    """

    def widen(array: Array) -> Array:
        return array.astype(working_dtype(array.dtype, stats.var.dtype, ghosts.var.dtype))

    old = stats._replace(mean=widen(stats.mean), var=widen(stats.var))
    stats, ghosts = lax.stop_gradient((stats, jax.tree.map(widen, ghosts)))
    size = ghosts.size.sum(0)
    if pooled:
        mean, var = _pool(old, ghosts, unbiased)
    else:
        mean, var = _moving_average(stats, ghosts, lax.stop_gradient(rate), unbiased)
    mean, var = mean.astype(stats.mean.dtype), var.astype(stats.var.dtype)
    absorbed = size > 0
    if may_skip:
        overflows = absorbed & _finite(old.mean, old.var) & ~_finite(mean, var)
        is_sound = jnp.all(_finite(ghosts.mean, ghosts.var) & ~overflows[None])
        absorbed &= on_all_features(is_sound, stats.mean, stats.count)
    mean, var = jnp.where(absorbed, mean, stats.mean), jnp.where(absorbed, var, stats.var)
    if pooled:
        count = stats.count + jnp.where(absorbed, size, 0).astype(stats.count.dtype)
        return lax.stop_gradient(RunningStats(mean, var, count)), absorbed
    if stats.count.shape == () and unseen and rate is not None:
        # Those shards could as well be other models, so no vote is taken. They agree on the count
        # because it ignores the values, which is harmless where it is not their weight.
        absorbed = jnp.any(size > 0) | uneven
    elif stats.count.shape == ():
        if uneven and rate is None:
            refuse = partial(_refuse_uneven, layer)
            jax.debug.callback(refuse, jnp.any(absorbed) & ~jnp.all(absorbed))
        absorbed = ~on_all_features(~jnp.any(absorbed), stats.mean, stats.count)
    return lax.stop_gradient(RunningStats(mean, var, advance(stats.count, absorbed))), absorbed


def _finite(mean: Array, var: Array) -> Array:
    return jnp.isfinite(mean) & jnp.isfinite(var)
