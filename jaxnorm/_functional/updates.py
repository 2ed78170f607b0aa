"""How running statistics absorb a batch."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._backends.spec import Axes, working_dtype
from jaxnorm._core.checks import Checker, is_concrete
from jaxnorm._core.meshes import varying_axes
from jaxnorm._core.moments import Moments, pool, weighted_mean
from jaxnorm._functional.stats import RunningStats


@dataclass(frozen=True)
class Rule:
    layer: str
    unbiased: bool  # whether the stored variance has Bessel's correction
    # Whether the statistics are the exact moments of all values. Then `count` has the features'
    # shape, and counts values rather than batches.
    pooled: bool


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
        # A first fine-tuning step replaces the state, even one that holds NaN. Later ones add a
        # difference, so the rounding of the weight cannot make a steady value drift.
        return jnp.where(weight == 1, batch, before + (batch - before) * weight)

    return blend(old.mean, mean), blend(old.var, var)


def _pool(old: RunningStats, ghosts: Moments, unbiased: bool) -> tuple[Array, Array]:
    size = old.count.astype(ghosts.size.dtype)
    mean, var = (jnp.where(size > 0, v, 0) for v in (old.mean, old.var / _bessel(size, unbiased)))
    parts = jax.tree.map(
        lambda a, b: jnp.concatenate([a[None], b]), Moments(size, mean, var), ghosts
    )
    pooled = pool(parts, axis=0)
    return pooled.mean, pooled.var * _bessel(pooled.size, unbiased)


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
    rule: Rule, stats: RunningStats, ghosts: Moments, rate: Array | float | None, *, uneven: bool
) -> tuple[RunningStats, Array]:
    """Absorbs one batch, unless it is empty or the result would not be finite.

    Args:
        rule: How.
        stats: The state before.
        ghosts: The batch's moments, of shape (ghost batches, *features).
        rate: `1 - momentum`, or `None` for a plain average over batches.
        uneven: Whether some features might have values and others none.

    Returns:
        The state afterwards, and where the batch was absorbed, in the shape of the count.
    """

    def widen(array: Array) -> Array:
        return array.astype(working_dtype(array.dtype, stats.var.dtype, ghosts.var.dtype))

    old = stats._replace(mean=widen(stats.mean), var=widen(stats.var))
    ghosts = jax.tree.map(widen, ghosts)
    size = ghosts.size.sum(0)
    if rule.pooled:
        mean, var = _pool(old, ghosts, rule.unbiased)
    else:
        mean, var = _blend(old, ghosts, rate, rule.unbiased)
    mean, var = mean.astype(stats.mean.dtype), var.astype(stats.var.dtype)
    overflows = (size > 0) & _finite(old.mean, old.var) & ~_finite(mean, var)
    absorbed = (size > 0) & jnp.all(_finite(ghosts.mean, ghosts.var) & ~overflows[None])
    mean, var = jnp.where(absorbed, mean, stats.mean), jnp.where(absorbed, var, stats.var)
    if rule.pooled:
        count = stats.count + jnp.where(absorbed, size, 0).astype(stats.count.dtype)
        return lax.stop_gradient(RunningStats(mean, var, count)), absorbed
    if stats.count.shape == ():
        if uneven and rate is None:
            refuse = partial(_refuse_uneven, rule.layer)
            jax.debug.callback(refuse, jnp.any(absorbed) & ~jnp.all(absorbed))
        absorbed = jnp.any(absorbed)
        # Where shard_map splits the features, their one counter has to stay replicated.
        if split := varying_axes(stats.mean) - varying_axes(stats.count):
            absorbed = lax.pmax(absorbed.astype(jnp.int32), tuple(sorted(split, key=str))) > 0
    return lax.stop_gradient(RunningStats(mean, var, advance(stats.count, absorbed))), absorbed


def _finite(mean: Array, var: Array) -> Array:
    return jnp.isfinite(mean) & jnp.isfinite(var)
