"""From a call of a module without running statistics to the code behind its function."""

from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorm._core.checks import Checker
from jaxnorm._functional import local_response
from jaxnorm._functional.group import instance_axes, normalize_groups
from jaxnorm._functional.layer import normalize_features
from jaxnorm._functional.stateless import Modulation, check_modulation, normalize_stateless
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


def _prepare(
    function: str,
    store: Store,
    axis_option: str,
    x: ArrayLike,
    mask: ArrayLike | None,
    skip: ArrayLike | None,
    modulation: Modulation | None,
    residual: ArrayLike | None = None,
) -> tuple[Checker, dict[str, Any]]:
    """The input and the options of `normalize_stateless`. `axis_option` names the features."""
    layer = store.layer
    x = as_array(layer, x)
    residual = as_addend(layer, x, residual, "residual")
    skip = as_addend(layer, x, skip, "skip")
    pair = check_modulation(type(layer).__name__, modulation)
    stretch, shift = (as_addend(layer, x, value, "modulation") for value in pair)
    shape = feature_shape(layer, x, getattr(layer, axis_option), axis_option)
    converted, scale, bias, dtype = store.operands(x, shape, [residual, skip, stretch, shift])
    options = {name: getattr(layer, name) for name in ("scale_offset", "epsilon", "activation")}
    options |= {"scale": scale, "bias": bias, "modulation": (stretch, shift), "dtype": dtype}
    options |= {"mask": mask, "skip": skip, "axis_name": _axis_name(store)}
    options["axis_index_groups"] = None if store.initializing else layer.axis_index_groups
    if residual is None:
        return checker(function, converted, dtype), options
    # A residual stream keeps its precision, whatever the layer would convert x to.
    return checker(f"add_{function}", x, dtype), options | {"residual": residual}


def layer_norm(store: Store, *arguments: Any, center: bool = True) -> Any:
    """Layer norm, or RMS norm if not `center`. The `arguments` are the last of `_prepare`."""
    layer, function = store.layer, "layer_norm" if center else "rms_norm"
    check, options = _prepare(function, store, "feature_axes", *arguments)
    options |= {"center": center, "cast_before_scale": layer.cast_before_scale}
    axes = {"axis": layer.feature_axes, "reduction_axes": layer.reduction_axes}
    return normalize_features(check, **axes, **options)


def group_norm(store: Store, *arguments: Any, group_size: int | None = None) -> Array:
    layer = store.layer
    check, options = _prepare("group_norm", store, "axis", *arguments)
    channels = check.x.shape[check.single_axis("axis", layer.axis)]
    num_groups = count_groups(channels, layer.num_groups, group_size)
    return normalize_groups(check, layer.axis, layer.reduction_axes, num_groups, **options)


def instance_norm(store: Store, *arguments: Any) -> Array:
    layer = store.layer
    check, options = _prepare("instance_norm", store, "feature_axes", *arguments)
    axes = instance_axes(check, "feature_axes", layer.feature_axes, None, layer.axis_name)
    return normalize_stateless(check, *axes, **options)


def local_response_norm(layer: Any, x: ArrayLike) -> Array:
    x = as_inexact(as_array(layer, x))
    return local_response.local_response_norm(
        x, size=layer.size, k=layer.k, alpha=layer.alpha, beta=layer.beta, axis=layer.axis
    )
