"""Group norm, and instance norm, whose groups are single channels."""

from collections.abc import Hashable
from typing import Any

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import Activation, Axes
from jaxnorm._core.checks import AxesLike, Checker, IndexGroups, check_flag, check_integer
from jaxnorm._functional.stateless import normalize_stateless


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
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
) -> Array:
    """Group normalization (Wu and He 2018, arXiv 1803.08494).

    Layer norm's formula, with statistics for each example and each group of adjacent channels.
    Arguments not listed here are those of `layer_norm`.

    Args:
        num_groups: Must divide the number of channels.
        axis: The channel axis.
        reduction_axes: The axes to average over, the channel axis among them. By default, all
            but the batch axis 0.
    """
    options = dict(locals())
    return normalize_groups(Checker("group_norm", options.pop("x")), **options)


def instance_norm(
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
    use_scale: bool = True,
    use_bias: bool = True,
) -> Array:
    """Instance normalization (Ulyanov et al. 2016, arXiv 1607.08022).

    Layer norm's formula and arguments, with statistics for each example and each channel: by
    default it averages over all axes but the batch axis 0 and the feature axes.

    Args:
        use_scale: If false, `scale` must be `None`. The module has this option too, and a layer
            ported from PyTorch sets it by default.
        use_bias: Likewise.
    """
    options = dict(locals())
    check = Checker("instance_norm", options.pop("x"))
    for name in ("scale", "bias"):
        is_used = check_flag(check.layer, f"use_{name}", options.pop(f"use_{name}"))
        if not is_used and options[name] is not None:
            raise check.error(
                f"there is a {name}, but use_{name} is False. If the options are ported from a "
                "PyTorch layer that has parameters, give the porting function affine=True."
            )
    if reduction_axes is None and not check.axes("axis", axis):
        raise check.error("axis is empty, but must name the channel axis, such as axis=-1.")
    axes = instance_axes(
        check, "axis", options.pop("axis"), options.pop("reduction_axes"), axis_name
    )
    return normalize_stateless(check, *axes, **options)


def normalize_groups(
    check: Checker, axis: AxesLike, reduction_axes: AxesLike | None, num_groups: int, **options: Any
) -> Array:
    """Group norm, for the function and the modules alike."""
    x, channel = check.x, check.single_axis("axis", axis)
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
    return normalize_stateless(check, (channel,), reduced, groups=num_groups, **options)


def instance_axes(
    check: Checker, option: str, axis: AxesLike, reduction_axes: AxesLike | None, axis_name: Any
) -> tuple[Axes, Axes]:
    """The features and the reduced axes. `option` is the caller's name for `axis`."""
    x, features = check.x, check.axes(option, axis)
    if reduction_axes is not None:
        reduced = check.axes("reduction_axes", reduction_axes)
    elif 0 in features:
        # The second sentence is Flax's, so that code which matches its error goes on working.
        raise check.error(
            f"{option}={axis} includes axis 0 of x of shape {x.shape}, which is the batch. The "
            "channel axes cannot include the leading dimension as this is assumed to be the batch "
            "axis. Give x a batch axis, or call jaxnorm.instance_norm with reduction_axes."
        )
    else:
        reduced = tuple(i for i in range(1, x.ndim) if i not in features)
    if not reduced and axis_name is None:
        raise check.error(
            f"x of shape {x.shape} has nothing to reduce: no axis is left beside the batch and the "
            f"features on {option}={axis}, so the output would be just the bias. Give x a spatial "
            "axis, or use layer norm."
        )
    return features, reduced
