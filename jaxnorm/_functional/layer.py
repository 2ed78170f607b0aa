"""Layer norm and RMS norm, alone or after a residual sum."""

from collections.abc import Hashable
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import Activation
from jaxnorm._core.checks import AxesLike, Checker, IndexGroups
from jaxnorm._functional.stateless import normalize_stateless


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: AxesLike = -1,
    reduction_axes: AxesLike | None = None,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    dtype: DTypeLike | None = None,
    skip: ArrayLike | None = None,
    activation: Activation | None = None,
    scale_offset: float = 0.0,
    cast_before_scale: bool = False,
) -> Array:
    """Layer normalization (Ba et al. 2016, arXiv 1607.06450).

    `y = (x - mean) / sqrt(var + epsilon) * scale + bias`, with the mean and the biased variance
    taken over the features of each example.

    Args:
        x: A floating-point array of any rank.
        scale: `None`, or an array of the features' shape. It may also have the rank of `x`, and
            then be full on other axes too: `(batch, 1, features)` gives each example its own.
        bias: Likewise.
        axis: The feature axes, which `scale` and `bias` span in ascending order.
        reduction_axes: The axes to average over, if not the feature axes.
        epsilon: Added to the variance. If it is traced, JAX differentiates the XLA formulas.
        mask: Broadcasts against `x`. Values where it is false are left out of the statistics,
            and may be NaN or infinite.
        axis_name: A mapped axis, or a tuple of them, whose shards share their statistics.
        axis_index_groups: Lists of shard indices; statistics are shared within each list.
        dtype: The dtype of the result, if not that of `x`.
        skip: An array of the shape of `x`, added to `y` in the same pass.
        activation: `"relu"` or `"silu"`, applied last, in the same pass.
        scale_offset: Added to `scale` in float32 or wider: 1 for Gemma's checkpoints.
        cast_before_scale: Whether to round the normalized value to `dtype`, and then apply the
            parameters in that dtype, as Llama and T5 do.

    Returns:
        An array of the shape of `x`.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        y = jaxnorm.layer_norm(jnp.array([10001.0, 10003.0]))
        assert jnp.allclose(y, jnp.array([-1.0, 1.0]))
        ```
    """
    return _normalize("layer_norm", center=True, **locals())


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    axis: AxesLike = -1,
    reduction_axes: AxesLike | None = None,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    dtype: DTypeLike | None = None,
    skip: ArrayLike | None = None,
    activation: Activation | None = None,
    scale_offset: float = 0.0,
    cast_before_scale: bool = False,
) -> Array:
    """Root-mean-square normalization (Zhang and Sennrich 2019, arXiv 1910.07467).

    `y = x / sqrt(mean(x ** 2) + epsilon) * scale + bias`. The arguments are those of `layer_norm`.
    """
    return _normalize("rms_norm", center=False, **locals())


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: AxesLike = -1,
    reduction_axes: AxesLike | None = None,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    dtype: DTypeLike | None = None,
    skip: ArrayLike | None = None,
    activation: Activation | None = None,
    scale_offset: float = 0.0,
    cast_before_scale: bool = False,
) -> tuple[Array, Array]:
    """`(layer_norm(x + residual), x + residual)`, in one pass over memory.

    `residual` has the shape of `x`. If their dtypes differ, the sum has the wider one. The other
    arguments are those of `layer_norm`.
    """
    return _normalize("add_layer_norm", center=True, **locals())


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    axis: AxesLike = -1,
    reduction_axes: AxesLike | None = None,
    epsilon: ArrayLike = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    dtype: DTypeLike | None = None,
    skip: ArrayLike | None = None,
    activation: Activation | None = None,
    scale_offset: float = 0.0,
    cast_before_scale: bool = False,
) -> tuple[Array, Array]:
    """`(rms_norm(x + residual), x + residual)`. The arguments are those of `add_layer_norm`."""
    return _normalize("add_rms_norm", center=False, **locals())


def _normalize(name: str, x: ArrayLike, **options: Any) -> Any:
    return normalize_features(Checker(name, x), **options)


def normalize_features(
    check: Checker, *, axis: AxesLike, reduction_axes: AxesLike | None, **options: Any
) -> Any:
    """Layer or RMS norm, for the functions and the modules alike."""
    features = check.axes("axis", axis)
    reduced = features if reduction_axes is None else check.axes("reduction_axes", reduction_axes)
    if not reduced and options["axis_name"] is None:
        name = "reduction_axes" if features else "axis"
        raise check.error(
            f"{name} is empty, so there is nothing to average over. Name at least one axis, such "
            f"as {name}=-1."
        )
    return normalize_stateless(check, features, reduced, **options)
