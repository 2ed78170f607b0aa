"""From a call of a batch norm or renorm module to the code behind its function, and back.

The function takes one counter, and a module has up to three. Each mode picks its own.
"""

from enum import Enum
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._core.checks import check_flag
from jaxnorm._functional.batch_step import normalize_batch
from jaxnorm._functional.stats import RunningStats, advance
from jaxnorm._modules.options import Limit
from jaxnorm._modules.store import Store, as_addend, as_array, checker, feature_shape

STEPS = "count"  # renorm's training steps
FINETUNED = "finetune_count"  # the batches in a fine-tuning average

# Recalibration puts one of these tallies, shaped like the mean, beside a layer's statistics.
# Unlike a flag or a new collection, it reaches the layer through any scan or vmap on the way.
POOLED = "recalibration_values"
AVERAGED = "recalibration_batches"
FROZEN = -1  # what a frozen layer writes in its tally


class Mode(Enum):
    """What becomes of the running statistics. The value names the counter that this takes."""

    EVALUATE = None
    BLEND = STEPS
    AVERAGE = FINETUNED
    RECALIBRATE_POOLED = POOLED
    RECALIBRATE_AVERAGED = AVERAGED


def _mode(
    layer: Any,
    tally: str | None,
    *,
    use_running_average: bool | None,
    update_stats: bool,
    finetune: bool,
) -> Mode:
    if layer.frozen:
        return Mode.EVALUATE
    if tally is not None:
        return Mode(tally)
    if use_running_average:
        return Mode.EVALUATE
    if use_running_average is None and update_stats and not finetune:
        raise ValueError(
            f"{type(layer).__name__}: use_running_average is not set. Pass it to the constructor "
            "or to the call: False to train, True to evaluate."
        )
    return Mode.AVERAGE if finetune or layer.momentum is None else Mode.BLEND


def _counter(store: Store, name: str | None) -> Array:
    count = None if name is None else store.read(name)
    return jnp.zeros((), jnp.int32) if count is None else jnp.asarray(count)


def _update_options(
    store: Store, mode: Mode, stores: bool, limits: tuple[Limit, Limit] | None
) -> dict[str, Any]:
    """The options of `normalize_batch` that depend on the mode."""
    layer = store.layer
    # Models are usually initialized on a batch of any size.
    ghost_size = None if store.initializing else layer.virtual_batch_size
    options = {"momentum": layer.momentum, "virtual_batch_size": ghost_size}
    if mode is Mode.RECALIBRATE_POOLED:
        return options | {"pooled": True, "virtual_batch_size": None}
    if mode in (Mode.AVERAGE, Mode.RECALIBRATE_AVERAGED):
        options["momentum"] = None if stores else 1.0
    # Renorm recalibrates as batch norm: its correction would pull towards the stale statistics.
    if limits is None or mode is Mode.RECALIBRATE_AVERAGED:
        return options
    rmax, dmax = (limit(_counter(store, STEPS)) if callable(limit) else limit for limit in limits)
    return options | {"limits": (rmax, dmax)}


def batch_norm(
    store: Store,
    x: ArrayLike,
    limits: tuple[Limit, Limit] | None,
    *,
    use_running_average: bool | None,
    mask: ArrayLike | None,
    skip: ArrayLike | None,
    update_stats: bool,
    finetune: bool,
) -> Array:
    """Batch norm, or renorm if there are `limits`."""
    layer, name = store.layer, type(store.layer).__name__
    check_flag(name, "frozen", layer.frozen)
    check_flag(name, "update_stats", update_stats)
    check_flag(name, "finetune", finetune)
    if use_running_average is not None:
        check_flag(name, "use_running_average", use_running_average)
    x = as_array(layer, x)
    skip = as_addend(layer, x, skip, "skip")
    shape = feature_shape(layer, x, layer.axis)
    x, scale, bias, dtype = store.operands(x, shape, [skip])
    check = checker("batch_norm" if limits is None else "batch_renorm", x, dtype)
    mean, var = store.moments(shape)
    if jnp.iscomplexobj(check.x) and not jnp.iscomplexobj(mean):
        mean = mean.astype(check.x.dtype)
    if store.initializing:
        _add_counters(store, renorm=limits is not None, finetune=finetune)

    tally = next((key for key in (POOLED, AVERAGED) if store.read(key) is not None), None)
    mode = _mode(
        layer,
        tally,
        use_running_average=use_running_average,
        update_stats=update_stats,
        finetune=finetune,
    )
    stores = mode is not Mode.EVALUATE and update_stats and not store.initializing
    count = _counter(store, mode.value)
    if count.shape == (var.size,):  # one for each feature, flat as NNX keeps them
        count = count.reshape(var.shape)
    stats = RunningStats(mean, var, count)
    options = _update_options(store, mode, stores, limits)
    y, new, absorbed = normalize_batch(
        check,
        layer.axis,
        scale,
        bias,
        stats,
        training=mode is not Mode.EVALUATE,
        unbiased=layer.unbiased,
        epsilon=layer.epsilon,
        mask=mask,
        skip=skip,
        activation=layer.activation,
        axis_name=None if store.initializing else layer.axis_name,
        axis_index_groups=None if store.initializing else layer.axis_index_groups,
        dtype=dtype,
        **options,
    )

    if tally is not None and layer.frozen and store.writable(tally):
        store.write(tally, jnp.full_like(_counter(store, tally), FROZEN))
    if stores:
        assert absorbed is not None
        if mode is not Mode.BLEND:
            store.write(mode.value, new.count)
        store.write("mean", new.mean)
        store.write("var", new.var)
        if "limits" in options and not finetune:
            store.write(STEPS, advance(_counter(store, STEPS), jnp.any(absorbed)))
    return y


def _add_counters(store: Store, *, renorm: bool, finetune: bool) -> None:
    for name, needed in ((STEPS, renorm), (FINETUNED, finetune or store.layer.momentum is None)):
        if needed and store.writable(name):
            store.write(name, _counter(store, name))
