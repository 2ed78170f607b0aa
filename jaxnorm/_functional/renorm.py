"""What batch renorm adds to batch norm: the correction, and the schedule of its limits."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Arrays
from jaxnorm._core.moments import Moments
from jaxnorm._core.options import check_constant


def correction(batch: Moments, epsilon: float, inputs: Arrays) -> tuple[Array, Array]:
    """The paper's `r` and `d`, which correct a batch towards the running statistics."""
    names = ("running_mean", "running_var", "rmax", "dmax")
    mean, var, rmax, dmax = (jnp.asarray(inputs[name], batch.var.dtype) for name in names)
    deviation = jnp.sqrt(var + epsilon)
    r = jnp.clip(jnp.sqrt(batch.var + epsilon) / deviation, 1 / rmax, rmax)
    d = jnp.clip((batch.mean - mean) / deviation, -dmax, dmax)
    # 0 / 0 arises from a running variance of 0 with epsilon 0. Then nothing is corrected.
    return jnp.where(jnp.isnan(r), 1, r), jnp.where(jnp.isnan(d), 0, d)


def renorm_schedule(
    step: ArrayLike,
    *,
    warmup_steps: int = 5_000,
    rmax: float = 3.0,
    rmax_step: int = 40_000,
    dmax: float = 5.0,
    dmax_step: int = 25_000,
) -> tuple[Array, Array]:
    """The limits of `batch_renorm` at a training step. The defaults are the paper's.

    The limits start at 1 and 0, which is batch norm, and open linearly after the warm-up.

    Args:
        step: The number of steps taken, such as `stats.count`. It may be traced.
        warmup_steps: How long the limits stay closed.
        rmax: The final limit on the ratio of deviations.
        rmax_step: The step that reaches it.
        dmax: The final limit on the difference of means.
        dmax_step: The step that reaches it.

    Returns:
        `(rmax, dmax)`, in float32.

    Example:
        ```python
        import jaxnorm

        assert jaxnorm.renorm_schedule(15_000)[1] == 2.5
        ```
    """
    layer = "renorm_schedule"
    start = check_constant(layer, "warmup_steps", warmup_steps)
    elapsed = jnp.asarray(step).astype(jnp.float32) - start

    def ramp(name: str, closed: float, limit: float, end: int) -> Array:
        limit = check_constant(layer, name, limit, low=closed)
        duration = check_constant(layer, f"{name}_step", end, low=warmup_steps) - start
        opened = closed + (limit - closed) * (elapsed / (duration or 1))
        opening = jnp.where(elapsed > 0, opened, closed)
        return jnp.where(elapsed >= duration, limit, opening)

    return ramp("rmax", 1.0, rmax, rmax_step), ramp("dmax", 0.0, dmax, dmax_step)
