"""Batch norm and batch renorm."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends import xla
from jaxnorm._backends.spec import Activation, Spec, working_dtype
from jaxnorm._core.checks import AxesLike, Checker, IndexGroups, check_constant, check_scalar
from jaxnorm._core.gradients import Inputs, Plan, normalize
from jaxnorm._core.meshes import sharded_like
from jaxnorm._core.operands import clean_overflow, clean_padding, spread
from jaxnorm._core.routing import route
from jaxnorm._functional import renorm
from jaxnorm._functional.ghosts import check_ghost_size, split_batch
from jaxnorm._functional.stats import RunningStats, check_stats, update_stats


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    stats: RunningStats,
    *,
    training: bool,
    axis: AxesLike = -1,
    momentum: ArrayLike | None = 0.99,
    epsilon: float = 1e-5,
    unbiased: bool = False,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    virtual_batch_size: int | None = None,
    activation: Activation | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, RunningStats]:
    """Batch normalization (Ioffe and Szegedy 2015, arXiv 1502.03167).

    `y = (x - mean) / sqrt(var + epsilon) * scale + bias`. Training takes the mean and the biased
    variance from the batch, over all axes but the features. Evaluation takes them from `stats`.

    Args:
        x: A floating-point array of any rank.
        scale: `None`, or an array of exactly the features' shape.
        bias: Likewise.
        stats: The running statistics, from `init_stats` or the previous call.
        training: Whether to use the batch's statistics and absorb them. Static.
        axis: The feature axes: -1 for NHWC, 1 for NCHW, or a tuple.
        momentum: The weight of the old statistics in an update; may be traced. `None` makes
            them the plain average over the `stats.count` batches so far and this one.
        epsilon: Added to the variance.
        unbiased: Whether the variance of `m` values enters the running one times `m / (m - 1)`.
        mask: Broadcasts against `x`. Values where it is false are left out of the statistics,
            and may be NaN or infinite.
        axis_name: A mapped axis, or a tuple of them, whose shards form one batch.
        axis_index_groups: Lists of shard indices; each list forms one batch.
        virtual_batch_size: In training, normalizes each run of this many examples apart. The
            running statistics absorb the average of those ghost batches' statistics.
        activation: `"relu"` or `"silu"`, applied to the result in the same pass.
        dtype: The dtype of `y`, if not that of `x`.

    Returns:
        `y` and the new running statistics, which carry no gradient. They are the old ones in
        evaluation, and after a batch that is empty, wholly masked or not finite.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        x = jnp.array([[1.0], [3.0]])
        stats = jaxnorm.init_stats(1)
        y, stats = jaxnorm.batch_norm(x, None, None, stats, training=True, momentum=0.9)
        assert jnp.allclose(stats.mean, 0.2)
        ```
    """
    return _checked_call("batch_norm", **locals())


def batch_renorm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    stats: RunningStats,
    *,
    training: bool,
    rmax: ArrayLike,
    dmax: ArrayLike,
    axis: AxesLike = -1,
    momentum: ArrayLike | None = 0.99,
    epsilon: float = 1e-5,
    unbiased: bool = False,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    virtual_batch_size: int | None = None,
    activation: Activation | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, RunningStats]:
    """Batch renormalization (Ioffe 2017, arXiv 1702.03275).

    Training corrects the batch's normalization towards the running one. With `s_B` and `s` the
    batch's and the running `sqrt(var + epsilon)`:

        r = clip(s_B / s, 1 / rmax, rmax)
        d = clip((mean_B - mean) / s, -dmax, dmax)
        y = scale * ((x - mean_B) / s_B * r + d) + bias

    `r` and `d` carry no gradient. The paper keeps a running deviation; this keeps a running
    variance, so that the update, evaluation and the other arguments are those of `batch_norm`.

    Args:
        rmax: At least 1; may be traced. See `renorm_schedule`.
        dmax: At least 0; may be traced. `rmax=1, dmax=0` is batch norm.
    """
    return _checked_call("batch_renorm", **locals())


def _checked_call(layer: str, x: ArrayLike, stats: RunningStats, **given: Any) -> Any:
    """Both layers, from their arguments by name."""
    check = Checker(layer, x)
    x, features = check.x, check.axes("axis", given["axis"])
    spec = Spec(
        reduced=tuple(axis for axis in range(x.ndim) if axis not in features),
        features=features,
        epsilon=check_constant(layer, "epsilon", given["epsilon"]),
        dtype=check.dtype(given["dtype"]),
        activation=check.activation(given["activation"]),
    )
    scale, bias = (check.parameter(name, given[name], features) for name in ("scale", "bias"))
    inputs = Inputs(x, scale, bias, check.mask(given["mask"]))
    state = check_stats(check, stats, features)
    momentum, ghost_size = given["momentum"], given["virtual_batch_size"]
    rate = None if momentum is None else 1 - check_scalar(layer, "momentum", momentum, 0, 1)
    limits = [
        check_scalar(layer, name, given[name], low)
        for name, low in (("rmax", 1), ("dmax", 0))
        if name in given
    ]
    if isinstance(given["training"], jax.core.Tracer):
        raise TypeError(
            f"{layer}: training is traced, but must be a Python bool. Name it in jit's "
            "static_argnames, or branch with jax.lax.cond."
        )
    if not given["training"]:
        route(layer, x).report("xla", "fixed statistics fuse into the neighbouring operations")
        return sharded_like(x, partial(_evaluate, spec), inputs, state), stats
    plan = Plan(route(layer, x), spec, check.sync(given["axis_name"], given["axis_index_groups"]))
    if ghost_size is not None:
        ghost_size = check_ghost_size(check, plan, ghost_size)
    train = partial(_train, plan, ghost_size, bool(given["unbiased"]))
    return sharded_like((x, state), train, inputs, state, rate, limits)


@partial(jax.jit, static_argnums=0, inline=True)
def _evaluate(spec: Spec, inputs: Inputs, stats: RunningStats) -> Array:
    x = clean_padding(inputs.x, inputs.mask)
    x = x.astype(working_dtype(x.dtype, stats.mean.dtype))
    per_feature = (stats.mean, stats.var, inputs.scale, inputs.bias)
    mean, var, scale, bias = jax.tree.map(partial(spread, spec, x), per_feature)
    return clean_overflow(xla.apply(spec, x, mean, var.real, scale, bias)[0], inputs.mask)


@partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _train(
    plan: Plan,
    ghost_size: int | None,
    unbiased: bool,
    inputs: Inputs,
    stats: RunningStats,
    rate: Array | None,
    limits: list[Array],
) -> tuple[Array, RunningStats]:
    x, scale, bias, mask, *_ = inputs
    if limits:  # the correction gives even a layer without parameters a scale and a bias
        scale = jnp.ones(stats.var.shape) if scale is None else scale
        bias = jnp.zeros(stats.var.shape) if bias is None else bias
    per_feature = jax.tree.map(partial(spread, plan.spec, x), (scale, bias, stats.mean, stats.var))
    scale, bias, mean, var = jax.tree.map(lambda array: array[None], per_feature)
    plan, inputs = split_batch(plan, Inputs(x, mask=mask), ghost_size)
    # Each ghost batch gets its own copy of the parameters, for renorm to correct.
    shape = plan.spec.params_shape(inputs.x.shape)
    scale, bias = jax.tree.map(lambda array: jnp.broadcast_to(array, shape), (scale, bias))
    inputs = inputs._replace(scale=scale, bias=bias)
    if limits:
        plan = replace(plan, correction=renorm.correction)
        inputs = inputs._replace(targets=renorm.Targets(mean, var, *limits))
    y, _, moments = normalize(plan, inputs)
    ghosts = jax.tree.map(lambda array: array.reshape(array.shape[0], *stats.var.shape), moments)
    return y.reshape(x.shape), update_stats(stats, ghosts, rate, unbiased)
