"""Group norm, and instance norm, whose groups are single channels."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

import jax
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import Activation, Spec
from jaxnorm._core.checks import AxesLike, Checker, IndexGroups, check_constant, check_integer
from jaxnorm._core.gradients import Inputs, Plan, normalize
from jaxnorm._core.meshes import sharded_like
from jaxnorm._core.operands import split_axis, spread
from jaxnorm._core.routing import route
from jaxnorm._functional.layer import checked_call


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    activation: Activation | None = None,
    axis: AxesLike = -1,
    reduction_axes: AxesLike | None = None,
    epsilon: float = 1e-6,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """Group normalization (Wu and He 2018, arXiv 1803.08494).

    Layer norm's formula, with statistics for each example and each group of adjacent channels.
    Arguments not listed here are those of `layer_norm`.

    Args:
        num_groups: Must divide the number of channels.
        activation: `"relu"` or `"silu"`, applied to the result in the same pass.
        axis: The channel axis.
        reduction_axes: The axes to average over, the channel axis among them. By default, all
            but the batch axis 0.
    """
    check = Checker("group_norm", x)
    x = check.x
    channel = check.single_axis("axis", axis)
    if reduction_axes is None:
        reduced = tuple(range(1, x.ndim)) or (0,)
    else:
        reduced = check.axes("reduction_axes", reduction_axes)
    if channel not in reduced:
        raise check.error(
            f"the reduced axes {reduced} of x of shape {x.shape} must include the channel axis "
            f"{channel}. Pass reduction_axes that do, or another axis."
        )
    num_groups = check_integer(check.layer, "num_groups", num_groups, low=1)
    if x.shape[channel] % num_groups:
        raise check.error(
            f"num_groups={num_groups} does not divide the {x.shape[channel]} channels that x of "
            f"shape {x.shape} has on axis={axis}. Pass a divisor, or another axis."
        )
    epsilon = check_constant(check.layer, "epsilon", epsilon)
    spec = Spec(
        reduced, (channel,), epsilon, check.dtype(dtype), True, check.activation(activation)
    )
    plan = Plan(route(check.layer, x), spec, check.sync(axis_name, axis_index_groups))
    scale = check.parameter("scale", scale, spec.features)
    bias = check.parameter("bias", bias, spec.features)
    inputs = Inputs(x, scale, bias, check.mask(mask))
    return sharded_like(x, partial(_in_groups, plan, num_groups), inputs)


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _in_groups(plan: Plan, num_groups: int, inputs: Inputs) -> Array:
    """Splits the channel axis into (groups, width), and reduces over the width."""
    x, scale, bias, mask, *_ = inputs
    spec, (channel,) = plan.spec, plan.spec.features
    inputs = Inputs(x, spread(spec, x, scale), spread(spec, x, bias), mask)
    width = x.shape[channel] // num_groups
    inputs = jax.tree.map(lambda array: split_axis(array, channel, num_groups, width), inputs)
    reduced = tuple(axis + (axis >= channel) for axis in spec.reduced)
    spec = replace(spec, reduced=reduced, features=(channel, channel + 1))
    return normalize(replace(plan, spec=spec), inputs).y.reshape(x.shape)


def instance_norm(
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
    """Instance normalization (Ulyanov et al. 2016, arXiv 1607.08022).

    Layer norm's formula and arguments, with statistics for each example and each channel: by
    default it averages over all axes but the batch axis 0 and the feature axes.
    """
    check = Checker("instance_norm", x)
    x, features = check.x, check.axes("axis", axis)
    if reduction_axes is not None:
        reduced = check.axes("reduction_axes", reduction_axes)
    elif 0 in features:
        raise check.error(
            f"axis={axis} includes axis 0 of x of shape {x.shape}, which is the batch. For an "
            "input without a batch axis, pass reduction_axes."
        )
    else:
        reduced = tuple(i for i in range(1, x.ndim) if i not in features)
    if not reduced:
        raise check.error(
            f"x of shape {x.shape} has nothing to reduce: no axis is left beside the batch and "
            f"the features on axis={axis}. It needs a spatial axis; for vectors, use layer_norm."
        )
    spec = Spec(
        reduced, features, check_constant(check.layer, "epsilon", epsilon), check.dtype(dtype)
    )
    plan = Plan(route(check.layer, x), spec, check.sync(axis_name, axis_index_groups))
    return checked_call(check, plan, scale, bias, mask)[0]
