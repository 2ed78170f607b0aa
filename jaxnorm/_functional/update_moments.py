"""How `RunningMoments` absorbs a batch."""

import math
import operator
from collections.abc import Hashable
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Arrays, Shape, working_dtype
from jaxnorm._backends.xla.values import nan_where
from jaxnorm._core.checks import Checker, is_no_mask, is_unchecked
from jaxnorm._core.collectives import merge_moments
from jaxnorm._core.meshes import on_all_features, sharded_like, vary_together
from jaxnorm._core.moments import Moments, pool
from jaxnorm._core.plan import Plan
from jaxnorm._core.refusal import refuse_if
from jaxnorm._functional.inputs import plan_call
from jaxnorm._functional.rounding import Total, add, add_integer, narrowed
from jaxnorm._functional.running_moments import Leaf, RunningMoments, check_moments, match

_FEWEST_VALUES_TO_TRY = 384

Nonfinite = Literal["value", "example", "batch"]


def update_moments(
    moments: RunningMoments,
    batch: object,
    *,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    nonfinite: Nonfinite = "value",
) -> RunningMoments:
    """The moments of all values so far and `batch` together. They carry no gradient.

    Args:
        moments: From `init_moments`, or an earlier call.
        batch: Like the example, with any number of leading axes, the same on every leaf.
        mask: Of the leading axes' shape, in which any size may be 1. Where it is false, an
            example is left out. It holds no weights: 1 and 0 are the only numbers allowed.
        axis_name: The axis or axes of `shard_map`, `pmap` or `vmap` to pool over as well.
        nonfinite: What a NaN or an infinity outside the padding leaves out. With `"value"`, a
            feature's other values stand for the whole batch. With `"example"`, the example that
            holds it is left out, on all leaves. Under both, a feature stays as it was if it has no
            value left, or if its squares overflow. With `"batch"`, nothing at all changes.

    Returns:
        Moments of the same dtypes, except that those in half precision become float32.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        moments = jaxnorm.init_moments(0.0)
        for batch in (jnp.zeros(4), jnp.full(2, 6.0)):
            moments = jaxnorm.update_moments(moments, batch)
        assert moments.count == 6 and jnp.allclose(moments.var, 8)
        ```
    """
    layer = "update_moments"
    moments = _in_working_dtype(check_moments(layer, moments))
    if not isinstance(nonfinite, str) or nonfinite not in get_args(Nonfinite):
        raise ValueError(
            f"{layer}: nonfinite is {nonfinite!r}, but must be one of {get_args(Nonfinite)}."
        )
    leaves = match(layer, "batch", batch, moments)
    if not leaves:
        return moments
    batch_shape = _common_batch_shape(leaves)
    valid = None if mask is None else _checked_mask(leaves[0].check, mask, batch_shape)
    plans, inputs = [], []
    for leaf, mean in zip(leaves, jax.tree.leaves(moments.mean), strict=True):
        axes = range(leaf.check.x.ndim)
        features, reduced = tuple(axes[len(batch_shape) :]), tuple(axes[: len(batch_shape)])
        dtype = working_dtype(leaf.check.x.dtype, mean.dtype)
        plan, arrays = plan_call(
            leaf.check, features, reduced, epsilon=0, axis_name=axis_name, dtype=dtype
        )
        if valid is not None:
            arrays["mask"] = valid.reshape(valid.shape + (1,) * mean.ndim)
        plans.append(plan)
        inputs.append(arrays)
    with jax.named_scope(layer):
        new = sharded_like(moments, partial(_update, tuple(plans), nonfinite), moments, inputs)
        if not is_unchecked(mask):
            return new
        is_wrong = is_no_mask(jnp.asarray(mask), counts=False)
        if plans[0].sync is not None:
            is_wrong = plans[0].sync.total(is_wrong.astype(jnp.int32)) > 0
        return new._replace(mean=jax.tree.map(partial(nan_where, is_wrong), new.mean))


def _in_working_dtype(moments: RunningMoments) -> RunningMoments:
    """For a state that was cast with its model. Half precision can neither count nor average."""
    if all(leaf.dtype.itemsize >= 4 for leaf in jax.tree.leaves(moments)):
        return moments
    moments = jax.tree.map(lambda leaf: leaf.astype(working_dtype(leaf.dtype)), moments)
    is_whole = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(moments)]).all()
    message = (
        "update_moments: moments overflowed when it was cast to half precision. Load it again, "
        "and keep it in float32: cast only the parameters."
    )
    is_lost = refuse_if(~is_whole, message)
    return moments._replace(mean=jax.tree.map(partial(nan_where, is_lost), moments.mean))


def _common_batch_shape(leaves: list[Leaf]) -> Shape:
    first = leaves[0]
    for leaf in leaves:
        if leaf.batch_shape != first.batch_shape:
            raise leaf.check.error(
                f"{leaf.check.name} has leading axes {leaf.batch_shape}, but {first.check.name} "
                f"has {first.batch_shape}. They share one count, so keep separate moments for "
                "leaves whose batches differ."
            )
    return first.batch_shape


def _checked_mask(check: Checker, mask: ArrayLike, batch_shape: Shape) -> Array:
    """Boolean, with the rank of the batch axes. It may come with more axes of size 1."""
    shape, rank = check.array("mask", mask).shape, len(batch_shape)
    leading, trailing = shape[:rank] or (1,) * rank, shape[rank:]
    fits = len(leading) == rank and all(
        m in (1, n) for m, n in zip(leading, batch_shape, strict=True)
    )
    if not fits or any(m != 1 for m in trailing):
        raise check.error(
            f"mask has shape {shape}, but must have the shape {batch_shape} of the leading axes, "
            "in which any size may be 1. It leaves out whole examples, not single features."
        )
    return Checker(check.layer, jnp.zeros(shape)).mask(mask, counts=False).reshape(leading)


def _examples(plan: Plan, inputs: Arrays) -> Array:
    """How many there are on all shards. As an integer: float32 would round a large batch's."""
    shape = inputs["x"].shape[: len(plan.spec.reduced)]
    if "mask" in inputs:
        mask = inputs["mask"]
        valid = jnp.broadcast_to(mask.reshape(mask.shape[: len(shape)]), shape)
        examples = jnp.sum(valid, dtype=jnp.uint32)
    else:
        examples = jnp.asarray(math.prod(shape), jnp.uint32)
    return examples if plan.sync is None else plan.sync.total(examples)


def _measure(plan: Plan, nonfinite: Nonfinite, inputs: Arrays) -> Moments:
    """One leaf's moments over all shards, in the shape of its state."""
    x, mask, alone = inputs["x"], inputs.get("mask"), replace(plan, sync=None)
    if nonfinite == "value":
        local = _measure_finite(alone, x, mask)
    else:
        local, _ = alone.measure(x, mask)
    whole = local if plan.sync is None else merge_moments(plan.sync, local)[0]
    return jax.tree.map(lambda a: a.squeeze(plan.spec.reduced).astype(plan.spec.dtype), whole)


def _measure_finite(plan: Plan, x: Array, mask: Array | None) -> Moments:
    """A mask for each value rules the kernels out, so a large batch first tries without one."""
    by_xla = replace(plan, route=replace(plan.route, requested="xla"))

    def carefully(is_needed: Array | bool) -> Moments:
        values = jnp.where(is_needed, x, 0)  # so that XLA moves no work out of the loop below
        return by_xla.measure(values, jnp.isfinite(values) & (True if mask is None else mask))[0]

    if not isinstance(x.size, int) or x.size < _FEWEST_VALUES_TO_TRY:
        return carefully(True)

    def again(state: tuple[Array, Moments]) -> tuple[Array, Moments]:
        return jnp.zeros_like(state[0]), carefully(state[0])

    first = plan.measure(x, mask)[0]
    # Unlike a `cond`, this loop is skipped under `vmap` too, unless some member needs it.
    start = vary_together((~jnp.all(jnp.isfinite(first.var)), first))
    return lax.while_loop(lambda state: state[0], lambda s: vary_together(again(s)), start)[1]


def absorb(size: Array, mean: Total, var: Total, batch: Moments) -> tuple[Total, Total]:
    """The mean and variance of `size` values and a batch together, in the batch's dtype.

    Pooling is unchanged by an offset to all means, or to all variances. Measured from the larger
    set's, it gives the small steps to add to those, with nothing rounded away.
    """
    size, mean, var = jax.tree.map(
        lambda a: a.astype(batch.var.dtype) if jnp.isrealobj(a) else a, (size, mean, var)
    )
    sizes = jnp.stack([jnp.broadcast_to(size, batch.size.shape), batch.size])

    def from_larger(old: Total, value: Array) -> tuple[Total, Array]:
        new = Total(value, jnp.zeros_like(value))
        origin = jax.tree.map(lambda a, b: jnp.where(size >= batch.size, a, b), old, new)
        gaps = [(t.value - origin.value) + (t.remainder - origin.remainder) for t in (old, new)]
        return origin, jnp.stack(gaps)

    (mean, means), (var, variances) = from_larger(mean, batch.mean), from_larger(var, batch.var)
    steps = pool(Moments(sizes, means, variances), axis=0)
    return add(mean, steps.mean), add(var, steps.var)


def _only_finite(old: RunningMoments, rank: int, inputs: list[Arrays]) -> list[Arrays]:
    """With masks that also leave out each example that is not finite on some leaf."""
    valid = jnp.array(True)
    for arrays in inputs:
        is_fit = jnp.isfinite(arrays["x"]) & arrays.get("mask", True)
        valid &= jnp.all(is_fit, range(rank, is_fit.ndim))
    valid = on_all_features(valid, old.mean, old.count)
    return [a | {"mask": jnp.expand_dims(valid, range(rank, a["x"].ndim))} for a in inputs]


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _update(
    plans: tuple[Plan, ...], nonfinite: Nonfinite, old: RunningMoments, inputs: list[Arrays]
) -> RunningMoments:
    old, inputs = lax.stop_gradient((old, inputs))
    if nonfinite == "example":
        inputs = _only_finite(old, len(plans[0].spec.reduced), inputs)
    examples = _examples(plans[0], inputs[0])
    fields = ("mean", "mean_remainder", "var", "var_remainder")
    before = list(zip(*(jax.tree.leaves(getattr(old, name)) for name in fields), strict=True))
    after, moved = [], []
    for plan, arrays, parts in zip(plans, inputs, before, strict=True):
        batch = _measure(plan, nonfinite, arrays)
        whole = batch._replace(size=jnp.full_like(batch.size, examples))
        totals = absorb(old.count, Total(*parts[:2]), Total(*parts[2:]), whole)
        mean, var = (narrowed(t, part.dtype) for t, part in zip(totals, parts[::2], strict=True))
        after.append((*mean, *var))
        moved.append((batch.size > 0) & jnp.isfinite(mean.value) & jnp.isfinite(var.value))

    if nonfinite == "batch":
        is_sound = reduce(operator.and_, map(jnp.all, moved), examples > 0)
        counts = on_all_features(is_sound, old.mean, old.count)
        moved = [counts] * len(moved)
    else:
        is_idle = ~reduce(operator.or_, map(jnp.any, moved))
        counts = ~on_all_features(is_idle, old.mean, old.count)
    count = Total(old.count, old.count_remainder)
    total = jax.tree.map(partial(jnp.where, counts), add_integer(count, examples), count)
    kept = [
        jax.tree.map(partial(jnp.where, m), a, b)
        for m, a, b in zip(moved, after, before, strict=True)
    ]
    structure: Any = jax.tree.structure(old.mean)
    trees = map(structure.unflatten, zip(*kept, strict=True))
    new = dict(zip(fields, trees, strict=True))
    return old._replace(count=total.value, count_remainder=total.remainder, **new)
