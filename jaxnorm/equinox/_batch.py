"""Equinox's batch norm, in both of its modes."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends.spec import promoted, working_dtype
from jaxnorm._core.checks import Checker
from jaxnorm._functional.batch import batch_norm
from jaxnorm._functional.batch_step import differentiable_moments
from jaxnorm._functional.rounding import next_toward
from jaxnorm._functional.stats import RunningStats, blend
from jaxnorm.equinox._stateless import has_channels


class BatchNorm(eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm`, with its arguments, fields and state.

    With `mode="batch"`, training runs on jaxnorm's kernels. With `mode="ema"` it normalizes by the
    running statistics, and runs on XLA. In both, a batch that is not finite changes no state.

    Example:
        ```python
        import equinox as eqx, jax, jax.numpy as jnp
        from jaxnorm.equinox import BatchNorm

        layer, state = eqx.nn.make_with_state(BatchNorm)(1, "batch", mode="batch")
        mapped = jax.vmap(layer, (0, None), (0, None), axis_name="batch")
        y, state = mapped(jnp.array([[1.0], [3.0]]), state)
        ```
    """

    def __call__(
        self,
        x: Array,
        state: eqx.nn.State,
        *,
        key: Array | None = None,
        inference: bool | None = None,
    ) -> tuple[Array, eqx.nn.State]:
        """Normalizes one example, channels first, and returns the next state too."""
        inference = self.inference if inference is None else inference
        if not has_channels(self, x):
            return super().__call__(x, state, inference=inference)
        mode = _with_running_statistics if self.mode == "ema" else _with_batch_statistics
        return mode(self, x, state, not inference)


def _check_width(stored: Array, x: Array) -> None:
    if x.dtype.itemsize == 8 > stored.dtype.itemsize:
        raise TypeError(
            f"BatchNorm: x is float64, which running statistics of {stored.dtype} cannot hold. "
            "Build the layer with dtype=jnp.float64, or convert x."
        )


def _normalize(layer: Any, x: Array, stats: RunningStats, *, training: bool) -> Any:
    scale, bias = (layer.weight, layer.bias) if layer.channelwise_affine else (None, None)
    sources = [a for a in (x, scale, bias, None if training else stats.mean) if a is not None]
    options = {"momentum": layer.momentum, "epsilon": layer.eps, "axis_name": layer.axis_name}
    return batch_norm(
        x, scale, bias, stats, training=training, axis=0, dtype=promoted(*sources), **options
    )


def _with_batch_statistics(layer: Any, x: Array, state: Any, training: bool) -> Any:
    """The stored averages start from no batches, and evaluation corrects them for that."""
    (mean, var), count = state.get(layer.batch_state_index), state.get(layer.batch_counter)
    if not training:
        steps = count.astype(working_dtype(mean.dtype))
        share = jnp.where(count == 0, 1, 1 - layer.momentum**steps)
        mean, var = ((a.astype(share.dtype) / share).astype(a.dtype) for a in (mean, var))
        return _normalize(layer, x, RunningStats(mean, var, count), training=False)[0], state
    _check_width(mean, x)
    y, new = _normalize(layer, x, RunningStats(mean, var, count), training=True)
    # Equinox's counter is weakly typed, and its state refuses one that is not.
    state = state.set(layer.batch_counter, jnp.where(new.count > count, count + 1, count))
    return y, state.set(layer.batch_state_index, (new.mean, new.var))


def _with_running_statistics(layer: Any, x: Array, state: Any, training: bool) -> Any:
    """Training first blends the batch in, and the gradient flows through its share."""
    old = used = state.get(layer.ema_state_index)
    if training:
        check, is_first = Checker("BatchNorm", x), state.get(layer.ema_first_time_index)
        check.per_feature("the running mean", old[0], check.axes("axis", 0))
        _check_width(old[0], x)
        batch = differentiable_moments(check, (0,), layer.axis_name)
        rate = jnp.where(is_first, 1, 1 - layer.momentum)
        used = tuple(_blend(before, now, rate) for before, now in zip(old, batch, strict=True))
        is_sound = jnp.all(jnp.isfinite(jnp.stack(used)))
        kept = tuple(jnp.where(is_sound, a, b) for a, b in zip(used, old, strict=True))
        state = state.set(layer.ema_state_index, kept)
        state = state.set(layer.ema_first_time_index, is_first & ~is_sound)
    mean, var = used
    return _normalize(layer, x, RunningStats(mean, var, jnp.int32(0)), training=False)[0], state


def _blend(before: Array, batch: Array, rate: Array) -> Array:
    """In half precision, a step that would be rounded away moves to the next number instead."""
    after = blend(before.astype(batch.dtype), batch, rate).astype(before.dtype)
    if before.dtype.itemsize >= 4:
        return after
    old, new, goal = lax.stop_gradient((before, after, batch.astype(before.dtype)))
    stalls = (new == old) & (goal != old) & (rate > 0)
    return after + jnp.where(stalls, next_toward(old, goal - old) - old, 0)
