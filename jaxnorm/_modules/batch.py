"""From a call of a batch norm or renorm module to the code behind its function, and back.

The function takes one counter, and a module has up to three. Each mode picks its own.
"""

from contextlib import nullcontext
from enum import Enum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import working_dtype
from jaxnorm._backends.xla.values import nan_where
from jaxnorm._core.checks import Checker, check_flag
from jaxnorm._core.meshes import on_all_features
from jaxnorm._core.refusal import refuse_if
from jaxnorm._core.routing import use_backend
from jaxnorm._functional.batch_step import normalize_batch
from jaxnorm._functional.stats import RunningStats, advance
from jaxnorm._modules.options import Limit
from jaxnorm._modules.store import Store, as_addend, as_array, as_inexact, checker, feature_shape

STEPS = "count"  # renorm's training steps
SBX_STEPS = "steps"  # the same in the checkpoints of SBX's renorm
FINETUNED = "finetune_count"  # the batches in a fine-tuning average

# Recalibration puts these beside a layer's statistics, shaped like the mean. Unlike a flag or a new
# collection, they reach the layer through any scan or vmap on the way.
POOLED = "recalibration_values"  # a tally
AVERAGED = "recalibration_batches"  # the other kind of tally
ROLE = "recalibration_role"  # where the layer says what it is
UNCALLED, FOREIGN, FROZEN, BIASED, UNBIASED = range(5)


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


def tally_in(store: Store) -> str | None:
    """The name of the layer's tally, while it is being recalibrated."""
    return next((key for key in (POOLED, AVERAGED) if store.read(key) is not None), None)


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
    use_running_average: bool | None,
    *,
    mask: ArrayLike | None,
    skip: ArrayLike | None = None,
    update_stats: bool = True,
    finetune: bool = False,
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
    # Statistics that are narrower than the arithmetic would round its updates away.
    wide = working_dtype(check.x.real.dtype)
    mean, var = (as_inexact(jnp.asarray(a)) for a in store.moments(shape, wide))
    mean, var = (a.astype(working_dtype(a.dtype, wide)) for a in (mean, var))
    if jnp.iscomplexobj(check.x) and not jnp.iscomplexobj(mean):
        mean = mean.astype(check.x.dtype)
    if store.initializing:
        _add_counters(store, renorm=limits is not None, finetune=finetune)

    tally = tally_in(store)
    mode = _mode(layer, tally, use_running_average, update_stats, finetune)
    stores = mode is not Mode.EVALUATE and update_stats and not store.initializing
    count = _counter(store, mode.value)
    if count.shape == (var.size,):  # one for each feature, flat as NNX keeps them
        count = count.reshape(var.shape)
    stats = RunningStats(mean, var, count)
    options = _update_options(store, mode, stores, limits)
    forgets = None
    if stores and mode is Mode.AVERAGE and not finetune and store.starts_from_defaults():
        forgets = _refuse_to_forget(store, stats)
        scale = nan_where(forgets, jnp.ones(shape) if scale is None else scale)
    is_measuring, left_out = tally is not None and mode is not Mode.EVALUATE, None
    if is_measuring:
        mask, left_out = _only_finite(check, mask)
    with use_backend("xla") if is_measuring else nullcontext():  # no kernel masks single values
        y, new, absorbed = normalize_batch(
            check,
            layer.axis,
            scale,
            bias,
            stats,
            training=mode is not Mode.EVALUATE,
            unbiased=layer.unbiased,
            may_skip=not is_measuring,
            epsilon=layer.epsilon,
            mask=mask,
            skip=skip,
            activation=layer.activation,
            axis_name=None if store.initializing else layer.axis_name,
            axis_index_groups=None if store.initializing else layer.axis_index_groups,
            dtype=dtype,
            **options,
        )
    if left_out is not None:  # so that later layers leave them out too
        y = nan_where(left_out, y)

    if tally is not None and (stores or layer.frozen) and store.writable(ROLE):
        role = FROZEN if layer.frozen else UNBIASED if layer.unbiased else BIASED
        store.write(ROLE, jnp.full_like(_counter(store, ROLE), role))
    if stores:
        assert absorbed is not None
        if forgets is not None:
            new = jax.tree.map(partial(jnp.where, forgets), stats, new)
        if mode is not Mode.BLEND:
            store.write(mode.value, new.count)
        store.write("mean", new.mean)
        store.write("var", new.var)
        if "limits" in options and not finetune:
            store.write(STEPS, advance(_counter(store, STEPS), jnp.any(absorbed)))
    return y


def _only_finite(check: Checker, mask: ArrayLike | None) -> tuple[Array, Array]:
    """A mask that also leaves out what is not finite, and the values that it newly leaves out."""
    is_finite = jnp.isfinite(check.x)
    if mask is None:
        return is_finite, ~is_finite
    valid = check.mask(mask)
    numbers = jnp.asarray(mask).reshape(valid.shape)  # traced ones have yet to be checked
    return jnp.where(is_finite, numbers, jnp.zeros_like(numbers)), valid & ~is_finite


def _refuse_to_forget(store: Store, stats: RunningStats) -> Array:
    """Raises if statistics were loaded without their count, so one batch would replace them."""
    message = (
        f"{type(store.layer).__name__}: momentum=None averages over all batches, but these "
        "statistics came without their number of batches, so this one would replace them. Pass "
        "count_for to the porting function that read them, or set the layer's counter. To start "
        "a new average on purpose, make the first call with finetune=True."
    )
    is_fresh = jnp.all((stats.mean == 0) & (stats.var == 1) | (stats.count != 0))
    return refuse_if(~on_all_features(is_fresh, stats.mean, stats.count), message)


def _add_counters(store: Store, *, renorm: bool, finetune: bool) -> None:
    for name, needed in ((STEPS, renorm), (FINETUNED, finetune or store.layer.momentum is None)):
        if needed and store.writable(name):
            store.write(name, _counter(store, name))
