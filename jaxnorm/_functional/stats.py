"""Running statistics and the rule that updates them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorm._backends.spec import Axes, working_dtype
from jaxnorm._core.checks import Checker
from jaxnorm._core.meshes import varying_axes
from jaxnorm._core.moments import Moments, pool, weighted_mean


class RunningStats(NamedTuple):
    """What batch norm and batch renorm remember between steps.

    Attributes:
        mean: The running mean, of the features' shape.
        var: The running variance, of the same shape.
        count: An int32 scalar: the number of batches absorbed.
    """

    mean: Array
    var: Array
    count: Array  # type: ignore[assignment]  # hides tuple.count


class PooledStats(RunningStats):
    """Statistics under recalibration, which become the exact moments of all values seen.

    `count` is a float array of the features' shape: the number of values behind each statistic.
    """


def init_stats(shape: int | Sequence[int], dtype: DTypeLike = jnp.float32) -> RunningStats:
    """Fresh running statistics: mean 0, variance 1 and count 0.

    Args:
        shape: The features' shape.
        dtype: The dtype that they keep. Half precision rounds small updates away.
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"init_stats: dtype is {jnp.dtype(dtype)}, but must be floating point.")
    return RunningStats(jnp.zeros(shape, dtype), jnp.ones(shape, dtype), jnp.zeros((), jnp.int32))


def check_stats(check: Checker, stats: Any, features: Axes, option: str = "axis") -> RunningStats:
    """`stats`, holding JAX arrays."""
    if not isinstance(stats, RunningStats):
        raise TypeError(
            f"{check.layer}: stats is a {type(stats).__name__}, but must be a RunningStats. "
            "Make one with init_stats(shape) or RunningStats(mean, var, count)."
        )
    mean = check.per_feature("stats.mean", stats.mean, features, option)
    var = check.per_feature("stats.var", check.floats("stats.var", stats.var), features, option)
    if not jnp.iscomplexobj(mean):
        check.floats("stats.mean", mean)
    count = check.array("stats.count", stats.count)
    is_counter = count.shape == () and jnp.issubdtype(count.dtype, jnp.integer)
    if not (is_counter or isinstance(stats, PooledStats)):
        raise check.error(
            f"stats.count has shape {count.shape} and dtype {count.dtype}, but must be an "
            "integer scalar."
        )
    return type(stats)(mean, var, count)


def _bessel(size: Array, unbiased: bool) -> Array | float:
    """The factor from the biased variance to the one that is stored."""
    return jnp.maximum(size, 1) / jnp.maximum(size - 1, 1) if unbiased else 1.0


def _blend(
    old: RunningStats, ghosts: Moments, rate: Array | float | None, unbiased: bool
) -> tuple[Array, Array]:
    mean, var = ghosts.mean, ghosts.var * _bessel(ghosts.size, unbiased)
    if mean.shape[0] == 1:
        mean, var = mean[0], var[0]
    else:
        mean, var = (weighted_mean(values, ghosts.size, axis=0) for values in (mean, var))
    rate = 1 / (old.count.astype(var.dtype) + 1) if rate is None else rate

    def blend(before: Array, batch: Array) -> Array:
        weight = jnp.asarray(rate).astype(batch.dtype)
        # A first fine-tuning step replaces the state, even one that holds NaN.
        return jnp.where(weight == 1, batch, before * (1 - weight) + batch * weight)

    return blend(old.mean, mean), blend(old.var, var)


def _pool(old: RunningStats, ghosts: Moments, unbiased: bool) -> tuple[Array, Array]:
    size = old.count.astype(ghosts.size.dtype)
    mean, var = (jnp.where(size > 0, v, 0) for v in (old.mean, old.var / _bessel(size, unbiased)))
    parts = jax.tree.map(
        lambda a, b: jnp.concatenate([a[None], b]), Moments(size, mean, var), ghosts
    )
    pooled = pool(parts, axis=0)
    return pooled.mean, pooled.var * _bessel(pooled.size, unbiased)


def update_stats(
    stats: RunningStats, ghosts: Moments, rate: Array | float | None, unbiased: bool
) -> RunningStats:
    """Absorbs one batch, unless it is empty or not finite.

    Args:
        stats: The state before.
        ghosts: The batch's moments, of shape (ghost batches, *features).
        rate: `1 - momentum`, or `None` for a plain average over batches.
        unbiased: Whether the stored variance has Bessel's correction.
    """

    def widen(array: Array) -> Array:
        return array.astype(working_dtype(array.dtype, stats.var.dtype, ghosts.var.dtype))

    old = stats._replace(mean=widen(stats.mean), var=widen(stats.var))
    ghosts = jax.tree.map(widen, ghosts)
    size = ghosts.size.sum(0)
    storable = jnp.isfinite(ghosts.mean) & jnp.isfinite(ghosts.var.astype(stats.var.dtype))
    absorbed = (size > 0) & jnp.all(storable)
    if isinstance(stats, PooledStats):
        mean, var = _pool(old, ghosts, unbiased)
        step = jnp.where(absorbed, size, 0)
    else:
        mean, var = _blend(old, ghosts, rate, unbiased)
        step = jnp.any(absorbed).astype(stats.count.dtype)
        # Where shard_map splits the features, their one counter has to stay replicated.
        if split := varying_axes(stats.mean) - varying_axes(stats.count):
            step = lax.pmax(step, tuple(sorted(split, key=str)))
    new = type(stats)(
        jnp.where(absorbed, mean.astype(stats.mean.dtype), stats.mean),
        jnp.where(absorbed, var.astype(stats.var.dtype), stats.var),
        stats.count + step.astype(stats.count.dtype),
    )
    return lax.stop_gradient(new)
