"""From a call of a batch norm or renorm module to a call of its function, and back to its state.

The function takes one counter, and a module has up to three. Each mode picks its own.
"""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import jaxnorm
from jaxnorm._core.checks import ComplexInput
from jaxnorm._functional.stats import PooledStats, RunningStats
from jaxnorm._modules.operands import Store, as_array, as_input, feature_shape
from jaxnorm._modules.options import Limit

STEPS = "count"  # renorm's training steps
FINETUNED = "finetune_count"  # the batches in a fine-tuning average

# Recalibration puts one of these tallies, shaped like the mean, beside a layer's statistics.
# Unlike a flag or a new collection, it reaches the layer through any scan or vmap on the way.
POOLED = "recalibration_values"
AVERAGED = "recalibration_batches"
FROZEN = -1  # what a frozen layer writes in its tally

Normalize = Callable[..., tuple[Array, RunningStats]]


def batch_norm(
    store: Store,
    x: ArrayLike,
    use_running_average: bool | None,
    *,
    mask: ArrayLike | None,
    update_stats: bool,
    finetune: bool,
    limits: tuple[Limit, Limit] | None,
) -> Array:
    """Batch norm, or renorm if there are `limits`."""
    layer = store.layer
    x = as_array(layer, x)
    shape = feature_shape(layer, x, layer.axis)
    x, scale, bias, dtype = store.operands(x, shape)
    x, (mean, var) = as_input(x, dtype), store.moments(shape)
    if isinstance(x, ComplexInput) and not jnp.iscomplexobj(mean):
        mean = mean.astype(x.value.dtype)
    options = {
        "axis": layer.axis,
        "momentum": layer.momentum,
        "epsilon": layer.epsilon,
        "unbiased": layer.unbiased,
        "mask": mask,
        "axis_name": None if store.initializing else layer.axis_name,
        "axis_index_groups": layer.axis_index_groups,
        "virtual_batch_size": None if store.initializing else layer.virtual_batch_size,
        "activation": layer.activation,
        "dtype": dtype,
    }
    normalize: Normalize = partial(jaxnorm.batch_norm, x, scale, bias, **options)
    stats = RunningStats(mean, var, _counter(store, STEPS))
    tally = next((name for name in (POOLED, AVERAGED) if store.read(name) is not None), None)
    if tally is not None:
        return _recalibrate(store, normalize, stats, tally, update_stats)
    if limits is not None:
        rmax, dmax = (limit(stats.count) if callable(limit) else limit for limit in limits)
        normalize = partial(jaxnorm.batch_renorm, x, scale, bias, rmax=rmax, dmax=dmax, **options)
    averaging = finetune or layer.momentum is None
    if store.initializing:
        for name, needed in ((STEPS, limits is not None), (FINETUNED, averaging)):
            if needed and store.writable(name):
                store.write(name, _counter(store, name))
    if use_running_average is None and update_stats and not (layer.frozen or finetune):
        raise ValueError(
            f"{type(layer).__name__}: use_running_average is not set. Pass it to the constructor "
            "or to the call: False to train, True to evaluate."
        )
    training = not (layer.frozen or use_running_average)
    if store.initializing or not (training and update_stats):
        return normalize(stats, training=training)[0]
    return _train(store, normalize, stats, averaging, limits is not None and not finetune)


def _counter(store: Store, name: str) -> Array:
    count = store.read(name)
    return jnp.zeros((), jnp.int32) if count is None else count


def _write_moments(store: Store, stats: RunningStats) -> None:
    store.write("mean", stats.mean)
    store.write("var", stats.var)


def _train(
    store: Store, normalize: Normalize, stats: RunningStats, averaging: bool, stepping: bool
) -> Array:
    steps = stats.count
    if averaging:
        stats = stats._replace(count=_counter(store, FINETUNED))
        y, new = normalize(stats, training=True, momentum=None)
        store.write(FINETUNED, new.count)
    else:
        y, new = normalize(stats, training=True)
    _write_moments(store, new)
    if stepping:  # a batch that was not absorbed is not a step
        store.write(STEPS, steps + (new.count - stats.count))
    return y


def _recalibrate(
    store: Store, normalize: Normalize, stats: RunningStats, tally: str, update_stats: bool
) -> Array:
    """Renorm runs as batch norm here: its correction would pull towards the stale statistics."""
    seen = _counter(store, tally).reshape(stats.var.shape)
    if store.layer.frozen:
        if store.writable(tally):
            store.write(tally, jnp.full_like(seen, FROZEN))
        return normalize(stats, training=False)[0]
    if tally == POOLED:
        stats = PooledStats(stats.mean, stats.var, seen)
        y, new = normalize(stats, training=True, virtual_batch_size=None)
    else:
        stats = stats._replace(count=seen.max(initial=0).astype(jnp.int32))
        y, new = normalize(stats, training=True, momentum=None)
    if update_stats:
        _write_moments(store, new)
        store.write(tally, jnp.full_like(seen, new.count))
    return y
