"""Equinox's batch norm, in both of its modes."""

from functools import partial
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends.spec import promoted, working_dtype
from jaxnorm._core.checks import Checker, check_scalar
from jaxnorm._core.meshes import on_all_features
from jaxnorm._functional.batch import batch_norm
from jaxnorm._functional.general import normalize_axes
from jaxnorm._functional.rounding import next_toward
from jaxnorm._functional.stats import RunningStats, blend
from jaxnorm.equinox._stateless import has_channels


class BatchNorm(eqx.nn.BatchNorm):
    """`equinox.nn.BatchNorm`, with its arguments, fields and state.

    With `mode="batch"`, training runs on jaxnorm's kernels. With `mode="ema"` it normalizes by the
    running statistics. In both, a batch that is not finite changes no state.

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


def _normalize(
    layer: Any, x: Array, stats: RunningStats, *, training: bool, share: Array | None = None
) -> Any:
    """`share` divides the statistics, in its own dtype, since the quotient may overflow theirs."""
    scale, bias = (layer.weight, layer.bias) if layer.channelwise_affine else (None, None)
    sources = [a for a in (x, scale, bias, None if training else stats.mean) if a is not None]
    if share is not None:
        mean, var = (a.astype(share.dtype) / share for a in (stats.mean, stats.var))
        stats = stats._replace(mean=mean, var=var)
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
        stats = RunningStats(mean, var, count)
        return _normalize(layer, x, stats, training=False, share=share)[0], state
    _check_width(mean, x)
    # The correction needs the batches that these very features absorbed, so each has a count.
    counts = jnp.full(mean.shape, count)
    y, new = _normalize(layer, x, RunningStats(mean, var, counts), training=True)
    is_skipped = on_all_features(jnp.all(new.count == count), mean, count)
    # Equinox's counter is weakly typed, and its state refuses one that is not.
    state = state.set(layer.batch_counter, jnp.where(is_skipped, count, count + 1))
    return y, state.set(layer.batch_state_index, (new.mean, new.var))


def _with_running_statistics(layer: Any, x: Array, state: Any, training: bool) -> Any:
    """Training first blends the batch in, and the gradient flows through its share."""
    old = state.get(layer.ema_state_index)
    if not training:
        stats = RunningStats(old[0], old[1], jnp.int32(0))
        return _normalize(layer, x, stats, training=False)[0], state
    Checker("BatchNorm", x).per_feature("the running mean", old[0], (0,))
    _check_width(old[0], x)
    is_first, reduced = state.get(layer.ema_first_time_index), tuple(range(1, x.ndim))
    # The batch's own norm, with any epsilon, is an affine map of x. So it can stand in for x.
    by_batch = partial(
        normalize_axes,
        "batch_norm",
        reduced=reduced,
        epsilon=1.0,
        axis_name=layer.axis_name,
        dtype=promoted(x, old[0], *([layer.weight] if layer.channelwise_affine else [])),
    )
    measured = by_batch({"x": x}, with_statistics=True)
    batch = [measured[name].reshape(-1) for name in ("mean", "var")]
    rate = jnp.where(is_first, 1, 1 - check_scalar("BatchNorm", "momentum", layer.momentum, 0, 1))
    mean, var = (blend(a.astype(b.dtype), b, rate) for a, b in zip(old, batch, strict=True))
    weight, bias = (layer.weight, layer.bias) if layer.channelwise_affine else (1, 0)
    gain = lax.rsqrt(var + layer.eps) * jnp.asarray(weight, var.dtype)
    scale, bias = (
        gain * jnp.sqrt(batch[1] + 1),
        gain * (batch[0] - mean) + jnp.asarray(bias, var.dtype),
    )
    y = by_batch(
        {"x": x, "scale": jnp.expand_dims(scale, reduced), "bias": jnp.expand_dims(bias, reduced)}
    )["y"]

    new = [_blend(before, now, rate) for before, now in zip(old, batch, strict=True)]
    is_sound = jnp.all(jnp.isfinite(jnp.stack(new)))
    kept = tuple(jnp.where(is_sound, a, b) for a, b in zip(new, old, strict=True))
    state = state.set(layer.ema_state_index, kept)
    return y, state.set(layer.ema_first_time_index, is_first & ~is_sound)


def _blend(before: Array, batch: Array, rate: Array) -> Array:
    """In half precision, a step that would be rounded away moves to the next number instead."""
    after = blend(before.astype(batch.dtype), batch, rate).astype(before.dtype)
    if before.dtype.itemsize >= 4:
        return after
    old, new, goal = lax.stop_gradient((before, after, batch.astype(before.dtype)))
    stalls = (new == old) & (goal != old) & (rate > 0)
    return after + jnp.where(stalls, next_toward(old, goal - old) - old, 0)
