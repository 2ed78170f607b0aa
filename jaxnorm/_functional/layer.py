"""Layer norm and RMS norm, alone or after a residual sum."""

from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import Spec
from jaxnorm._core.checks import AxesLike, Checker, IndexGroups, check_constant
from jaxnorm._core.gradients import Inputs, Plan, normalize
from jaxnorm._core.meshes import sharded_like
from jaxnorm._core.operands import spread
from jaxnorm._core.routing import route


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: AxesLike = -1,
    reduction_axes: AxesLike | None = None,
    epsilon: float = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Layer normalization (Ba et al. 2016, arXiv 1607.06450).

    `y = (x - mean) / sqrt(var + epsilon) * scale + bias`, with the mean and the biased variance
    taken over the features of each example.

    Args:
        x: A floating-point array of any rank.
        scale: `None`, or an array of exactly the features' shape.
        bias: Likewise.
        axis: The feature axes, which `scale` and `bias` span in ascending order.
        reduction_axes: The axes to average over, if not the feature axes.
        epsilon: Added to the variance.
        mask: Broadcasts against `x`. Values where it is false are left out of the statistics,
            and may be NaN or infinite.
        axis_name: A mapped axis, or a tuple of them, whose shards share their statistics.
        axis_index_groups: Lists of shard indices; statistics are shared within each list.
        dtype: The dtype of the result, if not that of `x`.

    Returns:
        An array of the shape of `x`.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        y = jaxnorm.layer_norm(jnp.array([10001.0, 10003.0]))
        assert jnp.allclose(y, jnp.array([-1.0, 1.0]))
        ```
    """
    check = Checker("layer_norm", x)
    plan = _plan(check, True, axis, reduction_axes, epsilon, axis_name, axis_index_groups, dtype)
    return checked_call(check, plan, scale, bias, mask)[0]


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: AxesLike = -1,
    reduction_axes: AxesLike | None = None,
    epsilon: float = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Root-mean-square normalization (Zhang and Sennrich 2019, arXiv 1910.07467).

    `y = x / sqrt(mean(x ** 2) + epsilon) * scale`. The arguments are those of `layer_norm`.
    """
    check = Checker("rms_norm", x)
    plan = _plan(check, False, axis, reduction_axes, epsilon, axis_name, axis_index_groups, dtype)
    return checked_call(check, plan, scale, None, mask)[0]


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: AxesLike = -1,
    reduction_axes: AxesLike | None = None,
    epsilon: float = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """`(layer_norm(x + residual), x + residual)`, in one pass over memory.

    `residual` has the shape of `x`. If their dtypes differ, the sum has the wider one. The other
    arguments are those of `layer_norm`.
    """
    check = Checker("add_layer_norm", x)
    plan = _plan(check, True, axis, reduction_axes, epsilon, axis_name, axis_index_groups, dtype)
    return checked_call(check, plan, scale, bias, mask, _residual(check, residual))


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: AxesLike = -1,
    reduction_axes: AxesLike | None = None,
    epsilon: float = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """`(rms_norm(x + residual), x + residual)`. The arguments are those of `add_layer_norm`."""
    check = Checker("add_rms_norm", x)
    plan = _plan(check, False, axis, reduction_axes, epsilon, axis_name, axis_index_groups, dtype)
    return checked_call(check, plan, scale, None, mask, _residual(check, residual))


def _plan(
    check: Checker,
    center: bool,
    axis: AxesLike,
    reduction_axes: AxesLike | None,
    epsilon: float,
    axis_name: Hashable | None,
    axis_index_groups: IndexGroups | None,
    dtype: DTypeLike | None,
) -> Plan:
    features = check.axes("axis", axis)
    reduced = features if reduction_axes is None else check.axes("reduction_axes", reduction_axes)
    epsilon = check_constant(check.layer, "epsilon", epsilon)
    spec = Spec(reduced, features, epsilon, check.dtype(dtype), center)
    return Plan(route(check.layer, check.x), spec, check.sync(axis_name, axis_index_groups))


def _residual(check: Checker, residual: ArrayLike) -> Array:
    convert = check.array if jnp.iscomplexobj(check.x) else check.floats
    residual = convert("residual", residual)
    if residual.shape != check.x.shape:
        raise check.error(
            f"residual has shape {residual.shape}, but must have x's shape {check.x.shape}. "
            "Nothing is broadcast."
        )
    return residual


def checked_call(
    check: Checker,
    plan: Plan,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    residual: Array | None = None,
) -> tuple[Array, Array]:
    """Checks the arrays and normalizes. Returns `y` and the array that was normalized."""
    x, features = check.x, plan.spec.features
    scale, bias = check.parameter("scale", scale, features), check.parameter("bias", bias, features)
    inputs = Inputs(x, scale, bias, check.mask(mask), residual)
    like = (x, None if residual is None else x)
    y, total = sharded_like(like, partial(_compute, plan), inputs)
    return y, x if total is None else total


@partial(jax.jit, static_argnums=0, inline=True)
def _compute(plan: Plan, inputs: Inputs) -> tuple[Array, Array | None]:
    x, scale, bias, mask, residual, _ = inputs
    total = None
    if residual is not None and (residual.dtype != x.dtype or mask is not None or plan.sync):
        with jax.numpy_dtype_promotion("standard"):
            dtype = jnp.promote_types(x.dtype, residual.dtype)  # even if one is weakly typed
        x = total = x.astype(dtype) + residual.astype(dtype)
        residual = None
    scale, bias = spread(plan.spec, x, scale), spread(plan.spec, x, bias)
    outputs = normalize(plan, Inputs(x, scale, bias, mask, residual))
    return outputs.y, total if residual is None else outputs.total
