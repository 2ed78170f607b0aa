"""How `RunningMoments` absorbs a batch."""

import math
from collections.abc import Hashable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Arrays, Shape
from jaxnorm._backends.xla.tuning import barrier
from jaxnorm._core.checks import Checker
from jaxnorm._core.meshes import on_all_features, sharded_like
from jaxnorm._core.moments import Moments, pool
from jaxnorm._core.passes import Plan
from jaxnorm._functional.inputs import plan_call
from jaxnorm._functional.running_moments import Leaf, RunningMoments, check_moments, match

Nonfinite = Literal["batch", "example"]


def update_moments(
    moments: RunningMoments,
    batch: object,
    *,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    nonfinite: Nonfinite = "batch",
) -> RunningMoments:
    """The moments of all values so far and `batch` together. They carry no gradient.

    Args:
        moments: From `init_moments`, or an earlier call.
        batch: Like the example, with any number of leading axes, the same on every leaf.
        mask: Of the leading axes' shape, in which any size may be 1. Where it is false, an
            example is left out. It holds no weights: 1 and 0 are the only numbers allowed.
        axis_name: The axis or axes of `shard_map`, `pmap` or `vmap` to pool over as well.
        nonfinite: What a NaN or an infinity outside the padding leaves out: the whole `"batch"`,
            which then changes nothing, or only the `"example"` that holds it, on all leaves.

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
    moments = check_moments(layer, moments)
    if not isinstance(nonfinite, str) or nonfinite not in ("batch", "example"):
        raise ValueError(f"{layer}: nonfinite is {nonfinite!r}, but must be 'batch' or 'example'.")
    leaves = match(layer, "batch", batch, moments)
    if not leaves:
        return moments
    batch_shape = _common_batch_shape(leaves)
    valid = None if mask is None else _checked_mask(leaves[0].check, mask, batch_shape)
    plans, inputs = [], []
    for leaf, mean in zip(leaves, jax.tree.leaves(moments.mean), strict=True):
        axes = range(leaf.check.x.ndim)
        features, reduced = tuple(axes[len(batch_shape) :]), tuple(axes[: len(batch_shape)])
        plan, arrays = plan_call(
            leaf.check, features, reduced, epsilon=0, axis_name=axis_name, dtype=mean.dtype
        )
        if valid is not None:
            arrays["mask"] = valid.reshape(valid.shape + (1,) * mean.ndim)
        plans.append(plan)
        inputs.append(arrays)
    with jax.named_scope(layer):
        return sharded_like(moments, partial(_update, tuple(plans), nonfinite), moments, inputs)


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
    return examples if plan.sync is None else lax.psum(examples, plan.sync.axis_name)


def _measure(plan: Plan, inputs: Arrays) -> Moments:
    """One leaf's moments over all shards, in the shape and dtype of its state."""
    moments, _ = plan.measure(inputs["x"], inputs.get("mask"))
    return jax.tree.map(lambda a: a.squeeze(plan.spec.reduced).astype(plan.spec.dtype), moments)


class _Total(NamedTuple):
    """A sum that keeps absorbing steps far below its last bit. In float32 it holds 48 bits."""

    value: Array
    remainder: Array  # what rounding left out of the value


def _exact_sum(a: Array, b: Array) -> _Total:
    """Knuth's two-sum. The barrier keeps XLA from simplifying the remainder to zero."""
    value = barrier(a + b)
    b_part = value - a
    return _Total(value, (a - (value - b_part)) + (b - b_part))


def _add(total: _Total, step: Array) -> _Total:
    value, lost = _exact_sum(total.value, step)
    return _exact_sum(value, total.remainder + lost)


def _add_integer(total: _Total, step: Array) -> _Total:
    """Exact for any uint32, which goes in two pieces that float32 holds."""
    low = step % 2**16
    dtype = total.value.dtype
    return _add(_add(total, (step - low).astype(dtype)), low.astype(dtype))


def _absorb(size: Array, mean: _Total, var: _Total, batch: Moments) -> tuple[_Total, _Total]:
    """The mean and variance of `size` values and a batch together.

    Pooling is unchanged by an offset to all means, or to all variances. Measured from the larger
    set's, it gives the small steps to add to those, with nothing rounded away.
    """
    sizes = jnp.stack([jnp.broadcast_to(size, batch.size.shape), batch.size])

    def from_larger(old: _Total, value: Array) -> tuple[_Total, Array]:
        new = _Total(value, jnp.zeros_like(value))
        origin = jax.tree.map(lambda a, b: jnp.where(size >= batch.size, a, b), old, new)
        gaps = [(t.value - origin.value) + (t.remainder - origin.remainder) for t in (old, new)]
        return origin, jnp.stack(gaps)

    (mean, means), (var, variances) = from_larger(mean, batch.mean), from_larger(var, batch.var)
    steps = pool(Moments(sizes, means, variances), axis=0)
    return _add(mean, steps.mean), _add(var, steps.var)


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
    structure: Any = jax.tree.structure(old.mean)

    def totals(values: object, remainders: object) -> list[_Total]:
        return list(map(_Total, jax.tree.leaves(values), jax.tree.leaves(remainders)))

    def trees(totals: list[_Total]) -> list[object]:
        return [structure.unflatten(arrays) for arrays in zip(*totals, strict=True)]

    means, variances = totals(old.mean, old.mean_remainder), totals(old.var, old.var_remainder)
    for i, (plan, arrays) in enumerate(zip(plans, inputs, strict=True)):
        size, batch = old.count.astype(plan.spec.dtype), _measure(plan, arrays)
        means[i], variances[i] = _absorb(size, means[i], variances[i], batch)
    examples = _examples(plans[0], inputs[0])
    total = _add_integer(_Total(old.count, old.count_remainder), examples)
    (mean, mean_remainder), (var, var_remainder) = trees(means), trees(variances)
    new = RunningMoments(mean, var, total.value, mean_remainder, var_remainder, total.remainder)

    is_sound = examples > 0
    for array in jax.tree.leaves((mean, var)):
        is_sound &= jnp.all(jnp.isfinite(array))
    is_sound = on_all_features(is_sound, old.mean, old.count)
    return jax.tree.map(lambda a, b: jnp.where(is_sound, a.astype(b.dtype), b), new, old)
