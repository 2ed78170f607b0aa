"""One call of batch norm or renorm, for the functions and the modules alike."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorm._backends.operations import APPLY
from jaxnorm._backends.spec import Arrays, Axes, Spec, working_dtype
from jaxnorm._backends.xla.values import clean_overflow, nan_where, widen
from jaxnorm._core.checks import (
    AxesLike,
    Checker,
    check_flag,
    check_integer,
    check_scalar,
    is_concrete,
    is_no_mask,
    is_unchecked,
    spoil_unless_between,
    spoil_unless_mask,
)
from jaxnorm._core.meshes import may_hide_features, sharded_like
from jaxnorm._core.moments import Moments
from jaxnorm._core.normalize import normalize
from jaxnorm._core.plan import Plan
from jaxnorm._core.primitive import INLINE
from jaxnorm._core.refusal import refuse_if
from jaxnorm._functional.inputs import plan_call, split_axis, spread
from jaxnorm._functional.stats import RunningStats, absorb, check_average, check_stats


def normalize_batch(
    check: Checker,
    axis: AxesLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    stats: RunningStats,
    *,
    training: bool,
    momentum: ArrayLike | None,
    unbiased: bool,
    virtual_batch_size: int | None,
    limits: tuple[ArrayLike, ArrayLike] | None = None,
    pooled: bool = False,
    may_skip: bool = True,
    **options: Any,
) -> tuple[Array, RunningStats, Array | None]:
    """`y`, the new statistics, and in training whether the batch entered them.

    `limits` are renorm's `rmax` and `dmax`. `pooled` and `may_skip` are as for `absorb`, and the
    first overrides the momentum. The other `options` are `plan_call`'s.
    """
    x, layer, features = check.x, check.layer, check.axes("axis", axis)
    reduced = tuple(i for i in range(x.ndim) if i not in features)
    training = check_flag(layer, "training", training)
    options |= {"evaluating": not training, "ghosts": virtual_batch_size is not None}
    plan, arrays = plan_call(check, features, reduced, **options)
    parameters = {
        name: check.per_feature(name, value, features)
        for name, value in (("scale", scale), ("bias", bias))
        if value is not None
    }
    state = check_stats(check, stats, features)
    if is_unchecked(mask := options.get("mask")):  # a bad one spoils y, and updates nothing
        scale = parameters.get("scale", jnp.ones(state.var.shape))
        parameters["scale"] = spoil_unless_mask(scale, mask)
        arrays["mask"] &= ~is_no_mask(jnp.asarray(mask), counts=True)
    rate = None if momentum is None else 1 - _checked_momentum(check, momentum, features)
    unbiased = check_flag(layer, "unbiased", unbiased)
    bounds = {}
    if limits is not None:
        bounds["rmax"] = check_scalar(layer, "rmax", limits[0], low=1)
        bounds["dmax"] = check_scalar(layer, "dmax", limits[1], low=0)
    if training and not is_concrete(bounds):  # the correction itself would ignore a NaN
        scale = parameters.get("scale", jnp.ones(state.var.shape))
        is_wrong = jnp.isnan(bounds["rmax"]) | jnp.isnan(bounds["dmax"])
        parameters["scale"] = nan_where(is_wrong, scale)
    with jax.named_scope(layer):
        if not training:
            evaluate = partial(_evaluate, plan.spec)
            y = sharded_like(x, evaluate, arrays, parameters, state, free=reduced)
            return y, stats, None
        if virtual_batch_size is not None:
            virtual_batch_size = _checked_ghost_size(check, plan, virtual_batch_size)
        if rate is None and "mask" in arrays and plan.sync is None:
            check_average(check, state, options["mask"], reduced)
        train = partial(_train, plan, virtual_batch_size, unbiased, pooled, may_skip)
        like, free = (x, state, state.count), () if virtual_batch_size else reduced[:1]
        return sharded_like(like, train, arrays, parameters, state, rate, bounds, free=free)


def _checked_momentum(check: Checker, value: Any, features: Axes) -> Any:
    """A scalar, or an array of the features' shape."""
    if not isinstance(value, list | tuple) and not getattr(value, "shape", ()):
        return _unless_spoiled(check.layer, check_scalar(check.layer, "momentum", value, 0, 1))
    momentum, shape = check.array("momentum", value), tuple(check.x.shape[i] for i in features)
    sizes = zip(momentum.shape[::-1], shape[::-1], strict=False)
    if momentum.ndim > len(shape) or any(m not in (1, n) for m, n in sizes):
        raise check.error(
            f"momentum has shape {momentum.shape}, but must be a scalar or have the features' "
            f"shape {shape}."
        )
    if is_concrete(value):
        with jax.ensure_compile_time_eval():
            for extreme in (jnp.min, jnp.max):
                bound = extreme(jnp.asarray(value), initial=int(extreme is jnp.min))
                check_scalar(check.layer, "momentum", bound, 0, 1)
    momentum = jnp.broadcast_to(momentum.astype(working_dtype(check.x.dtype)).real, shape)
    if is_concrete(value):
        return momentum
    return _unless_spoiled(check.layer, spoil_unless_between(momentum, 0, 1))


def _unless_spoiled(layer: str, momentum: Any) -> Any:
    """Raises if a traced momentum is NaN. Where nothing can raise, that NaN stops the update."""
    if is_concrete(momentum):
        return momentum
    message = f"{layer}: momentum must be between 0 and 1, but its traced value is not."
    return nan_where(refuse_if(jnp.isnan(momentum).any(), message), momentum)


@partial(jax.jit, static_argnums=0, inline=True)
def _evaluate(spec: Spec, arrays: Arrays, parameters: Arrays, stats: RunningStats) -> Array:
    arrays = dict(arrays)
    spec = replace(spec, epsilon=arrays.pop("epsilon", spec.epsilon))  # type: ignore[arg-type]
    x = arrays["x"] = widen(arrays["x"], working_dtype(arrays["x"].dtype, stats.mean.dtype))
    per_feature = parameters | {"mean": stats.mean, "var": stats.var}
    arrays |= {name: spread(spec, x, array) for name, array in per_feature.items()}
    y = APPLY.reference(spec, **arrays | {"var": arrays["var"].real})["y"]
    return clean_overflow(y, arrays.get("mask"), x.dtype)


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4), inline=INLINE)
def _train(
    plan: Plan,
    ghost_size: int | None,
    unbiased: bool,
    pooled: bool,
    may_skip: bool,
    arrays: Arrays,
    parameters: Arrays,
    stats: RunningStats,
    rate: Array | None,
    limits: Arrays,
) -> tuple[Array, RunningStats, Array]:
    x, mask, features_shape = arrays["x"], arrays.get("mask"), stats.var.shape
    uneven = mask is not None and any(mask.shape[axis] != 1 for axis in plan.spec.features)
    if limits:  # the correction gives even a layer without parameters a scale and a bias
        plan = replace(plan, renorm=True)
        defaults = {"scale": jnp.ones(features_shape), "bias": jnp.zeros(features_shape)}
        parameters = defaults | parameters | {"running_mean": stats.mean, "running_var": stats.var}
    parameters = {name: spread(plan.spec, x, array)[None] for name, array in parameters.items()}
    scalars = limits | {name: array for name, array in arrays.items() if name == "epsilon"}
    large = {name: array for name, array in arrays.items() if name not in scalars}
    plan, large = _split_into_ghosts(plan, large, ghost_size)
    outputs = normalize(plan, large | parameters | scalars)
    moments = lax.stop_gradient(Moments(plan.size(large, outputs), outputs["mean"], outputs["var"]))
    ghosts = jax.tree.map(lambda array: array.reshape(array.shape[0], *features_shape), moments)
    options = {"unbiased": unbiased, "pooled": pooled, "may_skip": may_skip, "uneven": uneven}
    options["unseen"] = may_hide_features(plan.sync.axis_name if plan.sync else ())
    stats, absorbed = absorb(plan.route.layer, stats, ghosts, rate, **options)
    return outputs["y"].reshape(x.shape), stats, absorbed


def _checked_ghost_size(check: Checker, plan: Plan, value: int) -> int:
    """A `virtual_batch_size` that divides the batch of all shards that share statistics."""
    size = check_integer(check.layer, "virtual_batch_size", value, low=1)
    if 0 not in plan.spec.reduced:
        raise check.error(
            f"virtual_batch_size needs a batch on axis 0, but that is a feature axis of x of "
            f"shape {check.x.shape}."
        )
    for shards in {len(group) for group in plan.sync.groups} if plan.sync else {1}:
        batch = check.x.shape[0] * shards
        if batch % size != 0:
            across = f" ({shards} shards of {check.x.shape[0]})" if shards > 1 else ""
            raise check.error(
                f"virtual_batch_size={size} does not divide the batch size {batch}{across}. "
                "Pass a divisor, or drop the last, smaller batch."
            )
    return size


def _split_into_ghosts(plan: Plan, inputs: Arrays, size: int | None) -> tuple[Plan, Arrays]:
    """Adds a leading axis that counts ghost batches: runs of examples that are normalized apart.

    With no `size`, there is one. A ghost batch may straddle shards, so a shard is cut into the
    largest pieces that never do.
    """
    if size is None:
        inputs = jax.tree.map(lambda array: array[None], inputs)
    else:
        batch = inputs["x"].shape[0]
        piece = size if batch % size == 0 else math.gcd(batch, size)
        inputs = jax.tree.map(lambda array: split_axis(array, 0, batch // piece, piece), inputs)
        if plan.sync is not None:
            plan = replace(plan, sync=replace(plan.sync, pieces=size // piece))
    return replace(plan, spec=plan.spec.mapped(shared=False)), inputs
