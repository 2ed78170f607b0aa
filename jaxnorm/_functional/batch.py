"""Batch norm and batch renorm."""

from collections.abc import Hashable

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import Activation
from jaxnorm._core.checks import Checker
from jaxnorm._core.options import AxesLike, IndexGroups
from jaxnorm._functional.batch_step import Step, normalize_batch
from jaxnorm._functional.common import Options
from jaxnorm._functional.stats import RunningStats


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    stats: RunningStats,
    *,
    training: bool,
    axis: AxesLike = -1,
    momentum: ArrayLike | None = 0.99,
    epsilon: ArrayLike = 1e-5,
    unbiased: bool = False,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    virtual_batch_size: int | None = None,
    skip: ArrayLike | None = None,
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
        momentum: The weight of the old statistics in an update: a number or one for each
            feature, which may be traced. `None` makes them the plain average over the
            `stats.count` batches so far and this one.
        epsilon: Added to the variance. If it is traced, JAX differentiates the XLA formulas.
        unbiased: Whether the variance of `m` values enters the running one times `m / (m - 1)`.
        mask: Broadcasts against `x`. Values where it is false are left out of the statistics,
            and may be NaN or infinite.
        axis_name: A mapped axis, or a tuple of them, whose shards form one batch.
        axis_index_groups: Lists of shard indices; each list forms one batch.
        virtual_batch_size: In training, normalizes each run of this many examples apart. The
            running statistics absorb the average of those ghost batches' statistics.
        skip: An array of the shape of `x`, added to `y` in the same pass.
        activation: `"relu"` or `"silu"`, applied last, in the same pass.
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
    options = Options(epsilon, mask, skip, activation, axis_name, axis_index_groups, dtype)
    step = Step(training, momentum, unbiased, virtual_batch_size)
    y, stats, _ = normalize_batch(Checker("batch_norm", x), axis, scale, bias, stats, step, options)
    return y, stats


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
    epsilon: ArrayLike = 1e-5,
    unbiased: bool = False,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    virtual_batch_size: int | None = None,
    skip: ArrayLike | None = None,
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
    options = Options(epsilon, mask, skip, activation, axis_name, axis_index_groups, dtype)
    step = Step(training, momentum, unbiased, virtual_batch_size, limits=(rmax, dmax))
    y, stats, _ = normalize_batch(
        Checker("batch_renorm", x), axis, scale, bias, stats, step, options
    )
    return y, stats
