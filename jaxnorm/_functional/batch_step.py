"""One call of batch norm or renorm, for the functions and the modules alike."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.operations import APPLY
from jaxnorm._backends.spec import Arrays, Axes, Spec, working_dtype
from jaxnorm._backends.xla.values import clean_overflow, widen
from jaxnorm._core.checks import Checker, is_concrete
from jaxnorm._core.meshes import sharded_like
from jaxnorm._core.options import AxesLike, check_flag, check_scalar
from jaxnorm._core.passes import Plan, normalize
from jaxnorm._functional import renorm
from jaxnorm._functional.common import Options, prepare, with_room_for_skip
from jaxnorm._functional.ghosts import check_ghost_size, split_batch
from jaxnorm._functional.shapes import spread
from jaxnorm._functional.stats import RunningStats, check_stats
from jaxnorm._functional.updates import Rule, absorb, check_average


@dataclass(frozen=True)
class Step:
    """What a call does with the running statistics, not yet checked."""

    training: bool
    momentum: ArrayLike | None
    unbiased: bool
    virtual_batch_size: int | None
    limits: tuple[ArrayLike, ArrayLike] | None = None  # renorm's rmax and dmax
    pooled: bool = False  # as in `Rule`; it overrides the momentum


class Result(NamedTuple):
    y: Array
    stats: RunningStats
    absorbed: Array | None  # in training, whether the batch entered the statistics


def normalize_batch(
    check: Checker,
    axis: AxesLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    stats: RunningStats,
    step: Step,
    options: Options,
) -> Result:
    x, layer, features = check.x, check.layer, check.axes("axis", axis)
    reduced = tuple(i for i in range(x.ndim) if i not in features)
    training = check_flag(layer, "training", step.training)
    plan, arrays = prepare(check, options, features, reduced, evaluating=not training)
    parameters = {
        name: check.per_feature(name, value, features)
        for name, value in (("scale", scale), ("bias", bias))
        if value is not None
    }
    state = check_stats(check, stats, features)
    rate = None if step.momentum is None else 1 - _checked_momentum(check, step.momentum, features)
    rule = Rule(layer, check_flag(layer, "unbiased", step.unbiased), step.pooled)
    limits = {}
    if step.limits is not None:
        limits["rmax"] = check_scalar(layer, "rmax", step.limits[0], low=1)
        limits["dmax"] = check_scalar(layer, "dmax", step.limits[1], low=0)
    with jax.named_scope(layer):
        if not training:
            y = sharded_like(x, partial(_evaluate, plan.spec), arrays, parameters, state)
            return Result(y, stats, None)
        ghost_size = step.virtual_batch_size
        if ghost_size is not None:
            ghost_size = check_ghost_size(check, plan, ghost_size)
        if rate is None and options.mask is not None and plan.sync is None:
            check_average(check, state, options.mask, reduced)
        train = partial(_train, plan, ghost_size, rule)
        like = Result(x, state, state.count)
        return sharded_like(like, train, arrays, parameters, state, rate, limits)


def _checked_momentum(check: Checker, value: Any, features: Axes) -> Any:
    """A scalar, or an array of the features' shape."""
    if not isinstance(value, list | tuple) and not getattr(value, "shape", ()):
        return check_scalar(check.layer, "momentum", value, 0, 1)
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
    return jnp.broadcast_to(momentum.astype(working_dtype(check.x.dtype)).real, shape)


@partial(jax.jit, static_argnums=0, inline=True)
def _evaluate(spec: Spec, arrays: Arrays, parameters: Arrays, stats: RunningStats) -> Array:
    arrays = dict(arrays)
    spec = replace(spec, epsilon=arrays.pop("epsilon", spec.epsilon))  # type: ignore[arg-type]
    x = arrays["x"] = widen(arrays["x"], working_dtype(arrays["x"].dtype, stats.mean.dtype))
    per_feature = parameters | {"mean": stats.mean, "var": stats.var}
    arrays |= {name: spread(spec, x, array) for name, array in per_feature.items()}
    y = APPLY.reference(spec, **arrays | {"var": arrays["var"].real})["y"]
    return clean_overflow(y, arrays.get("mask"))


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _train(
    plan: Plan,
    ghost_size: int | None,
    rule: Rule,
    arrays: Arrays,
    parameters: Arrays,
    stats: RunningStats,
    rate: Array | None,
    limits: Arrays,
) -> Result:
    x, dtype, features_shape = arrays["x"], plan.spec.dtype, stats.var.shape
    plan, arrays = with_room_for_skip(plan, arrays)
    if limits:  # the correction gives even a layer without parameters a scale and a bias
        plan = replace(plan, correction=renorm.correction)
        defaults = {"scale": jnp.ones(features_shape), "bias": jnp.zeros(features_shape)}
        parameters = defaults | parameters | {"running_mean": stats.mean, "running_var": stats.var}
    parameters = {name: spread(plan.spec, x, array)[None] for name, array in parameters.items()}
    scalars = limits | {name: array for name, array in arrays.items() if name == "epsilon"}
    large = {name: array for name, array in arrays.items() if name not in scalars}
    plan, large = split_batch(plan, large, ghost_size)
    y, _, moments = normalize(plan, large | parameters | scalars)
    y = clean_overflow(y.astype(dtype).reshape(x.shape), arrays.get("mask"))
    ghosts = jax.tree.map(lambda array: array.reshape(len(array), *features_shape), moments)
    mask = arrays.get("mask")
    uneven = mask is not None and any(mask.shape[axis - 1] != 1 for axis in plan.spec.features[1:])
    return Result(y, *absorb(rule, stats, ghosts, rate, uneven=uneven))
