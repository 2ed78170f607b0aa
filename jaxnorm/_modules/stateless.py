"""From a call of a module without running statistics to the code behind its function."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorm._core.checks import AxesLike, Checker
from jaxnorm._functional import local_response
from jaxnorm._functional.group import group_layout, instance_layout
from jaxnorm._functional.layer import layer_layout
from jaxnorm._functional.stateless import (
    Layout,
    Modulation,
    check_modulation,
    normalize_stateless,
)
from jaxnorm._modules.options import count_groups
from jaxnorm._modules.store import Store, as_addend, as_array, as_inexact, checker, feature_shape


def _axis_name(store: Store) -> Any:
    axis_name = store.layer.axis_name
    if store.initializing and axis_name is not None:
        try:
            lax.axis_size(axis_name)
        except NameError:  # models are usually initialized outside their mapped axis
            return None
    return axis_name


def _normalize(
    function: str,
    store: Store,
    x: ArrayLike,
    features: tuple[str, AxesLike],
    layout: Callable[[Checker], Layout],
    *,
    mask: ArrayLike | None,
    skip: ArrayLike | None,
    modulation: Modulation | None,
    residual: ArrayLike | None = None,
    cast_before_scale: bool = False,
) -> Any:
    """`features` is the name and the value of the option that gives the feature axes."""
    layer = store.layer
    x = as_array(layer, x)
    residual = as_addend(layer, x, residual, "residual")
    skip = as_addend(layer, x, skip, "skip")
    stretch, shift = (
        as_addend(layer, x, value, "modulation")
        for value in check_modulation(type(layer).__name__, modulation)
    )
    shape = feature_shape(layer, x, features[1], features[0])
    converted, scale, bias, dtype = store.operands(x, shape, [residual, skip, stretch, shift])
    # A residual stream keeps its precision, whatever the layer would convert x to.
    check = checker(function, converted if residual is None else x, dtype)
    return normalize_stateless(
        check,
        layout(check),
        scale,
        bias,
        scale_offset=layer.scale_offset,
        cast_before_scale=cast_before_scale,
        modulation=(stretch, shift),
        residual=residual,
        epsilon=layer.epsilon,
        mask=mask,
        skip=skip,
        activation=layer.activation,
        axis_name=_axis_name(store),
        axis_index_groups=None if store.initializing else layer.axis_index_groups,
        dtype=dtype,
    )


def layer_norm(store: Store, x: ArrayLike, *, center: bool, **arguments: Any) -> Any:
    """Layer norm, or RMS norm if not `center`. The `arguments` are those of the module's call."""
    layer = store.layer
    function = "layer_norm" if center else "rms_norm"
    layout = partial(
        layer_layout,
        axis=layer.feature_axes,
        reduction_axes=layer.reduction_axes,
        axis_name=layer.axis_name,
        center=center,
    )
    function = function if arguments["residual"] is None else f"add_{function}"
    features = ("feature_axes", layer.feature_axes)
    return _normalize(
        function, store, x, features, layout, cast_before_scale=layer.cast_before_scale, **arguments
    )


def group_norm(
    store: Store, x: ArrayLike, group_size: int | None = None, **arguments: Any
) -> Array:
    layer = store.layer

    def layout(check: Checker) -> Layout:
        channels = check.x.shape[check.single_axis("axis", layer.axis)]
        num_groups = count_groups(channels, layer.num_groups, group_size)
        return group_layout(check, layer.axis, layer.reduction_axes, num_groups)

    return _normalize("group_norm", store, x, ("axis", layer.axis), layout, **arguments)


def instance_norm(store: Store, x: ArrayLike, **arguments: Any) -> Array:
    layer = store.layer

    def layout(check: Checker) -> Layout:
        if 0 in check.axes("feature_axes", layer.feature_axes):
            # The last sentence is Flax's, so that code which matches its error goes on working.
            raise ValueError(
                f"{type(layer).__name__}: feature_axes={layer.feature_axes} includes axis 0 of x "
                f"of shape {check.x.shape}, which is the batch. The channel axes cannot include "
                "the leading dimension as this is assumed to be the batch axis."
            )
        found = instance_layout(check, layer.feature_axes, None)
        if not found.reduced and layer.axis_name is None:
            raise ValueError(
                f"{type(layer).__name__}: x of shape {check.x.shape} has nothing to reduce: no "
                "axis is left beside the batch and the features, so the output would be just the "
                "bias. Give x a spatial axis, or use LayerNorm."
            )
        return found

    features = ("feature_axes", layer.feature_axes)
    return _normalize("instance_norm", store, x, features, layout, **arguments)


def local_response_norm(layer: Any, x: ArrayLike) -> Array:
    x = as_inexact(as_array(layer, x))
    return local_response.local_response_norm(
        x, size=layer.size, k=layer.k, alpha=layer.alpha, beta=layer.beta, axis=layer.axis
    )
