"""Folding batch norm's evaluation into the linear layer before it."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorm._backends.spec import working_dtype
from jaxnorm._core.checks import Checker
from jaxnorm._core.options import AxesLike, check_constant
from jaxnorm._functional.stats import RunningStats, check_stats


def fold_batch_norm(
    kernel: ArrayLike,
    kernel_bias: ArrayLike | None,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    stats: RunningStats,
    *,
    epsilon: float = 1e-5,
    out_axis: AxesLike = -1,
) -> tuple[Array, Array]:
    """Merges batch norm or renorm, as evaluated, into the dense or convolution layer before it.

    Args:
        kernel: The weights of that layer.
        kernel_bias: Its bias, or `None`.
        scale: The norm's scale, or `None`.
        bias: The norm's bias, or `None`.
        stats: The norm's running statistics.
        epsilon: The norm's epsilon.
        out_axis: The axes of `kernel` that count output features. That is -1 for Flax's `Dense`,
            `Conv` (grouped too) and `ConvTranspose`, and -2 with `transpose_kernel=True`.

    Returns:
        The kernel and the bias of one layer that computes both. Each keeps its dtype; a new bias
        has the kernel's.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        x, kernel, stats = jnp.ones((4, 3)), jnp.ones((3, 2)), jaxnorm.init_stats(2)
        y, _ = jaxnorm.batch_norm(x @ kernel, None, None, stats, training=False)
        folded, offset = jaxnorm.fold_batch_norm(kernel, None, None, None, stats)
        assert jnp.allclose(x @ folded + offset[None], y)
        ```
    """
    check = Checker("fold_batch_norm", kernel, name="kernel")
    kernel, features = check.x, check.axes("out_axis", out_axis)
    stats = check_stats(check, stats, features, "out_axis")
    wide = working_dtype(kernel.dtype, stats.var.dtype)

    def optional(name: str, value: ArrayLike | None, default: float) -> Array | float:
        if value is None:
            return default
        return check.per_feature(name, value, features, "out_axis").astype(wide)

    epsilon = check_constant(check.layer, "epsilon", epsilon)
    gain = optional("scale", scale, 1.0) * lax.rsqrt(stats.var.astype(wide) + epsilon)
    centred = optional("kernel_bias", kernel_bias, 0.0) - stats.mean.astype(wide)
    offset = centred * gain + optional("bias", bias, 0.0)
    others = [axis for axis in range(kernel.ndim) if axis not in features]
    folded = kernel.astype(wide) * jnp.expand_dims(gain, others)
    offset_like = kernel if kernel_bias is None else check.floats("kernel_bias", kernel_bias)
    return folded.astype(kernel.dtype), offset.astype(offset_like.dtype)
