"""From a call of a module without running statistics to a call of its function."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

import jaxnorm
from jaxnorm._modules.operands import Store, as_array, as_input, feature_shape, output_dtype
from jaxnorm._modules.options import count_groups


def _options(store: Store, mask: ArrayLike | None, dtype: Any) -> dict[str, Any]:
    layer, axis_name = store.layer, store.layer.axis_name
    if store.initializing and axis_name is not None:
        try:
            lax.axis_size(axis_name)
        except NameError:  # models are usually initialized outside their mapped axis
            axis_name = None
    return {
        "epsilon": layer.epsilon,
        "mask": mask,
        "axis_name": axis_name,
        "axis_index_groups": layer.axis_index_groups,
        "dtype": dtype,
    }


def layer_norm(
    store: Store, x: ArrayLike, mask: ArrayLike | None, residual: ArrayLike | None, center: bool
) -> Any:
    """Layer norm, or RMS norm if not `center`."""
    layer = store.layer
    x = as_array(layer, x)
    residual = None if residual is None else as_array(layer, residual, "residual")
    shape = feature_shape(layer, x, layer.feature_axes, "feature_axes")
    x, scale, bias, dtype = store.operands(x, shape, residual)
    options = _options(store, mask, dtype)
    options |= {"scale": scale, "axis": layer.feature_axes, "reduction_axes": layer.reduction_axes}
    if center:
        options["bias"] = bias
    if residual is None:
        return (jaxnorm.layer_norm if center else jaxnorm.rms_norm)(as_input(x, dtype), **options)
    if not jnp.issubdtype(residual.dtype, jnp.inexact):
        residual = residual.astype(output_dtype(None, x, residual))
    add_norm = jaxnorm.add_layer_norm if center else jaxnorm.add_rms_norm
    return add_norm(as_input(x, dtype), residual, **options)


def group_norm(
    store: Store, x: ArrayLike, mask: ArrayLike | None, group_size: int | None = None
) -> Array:
    layer = store.layer
    x = as_array(layer, x)
    shape = feature_shape(layer, x, layer.axis)
    num_groups = count_groups(shape[0], layer.num_groups, group_size)
    x, scale, bias, dtype = store.operands(x, shape)
    return jaxnorm.group_norm(
        as_input(x, dtype),
        scale,
        bias,
        num_groups=num_groups,
        activation=layer.activation,
        axis=layer.axis,
        reduction_axes=layer.reduction_axes,
        **_options(store, mask, dtype),
    )


def instance_norm(store: Store, x: ArrayLike, mask: ArrayLike | None) -> Array:
    layer = store.layer
    x = as_array(layer, x)
    shape = feature_shape(layer, x, layer.feature_axes, "feature_axes")
    x, scale, bias, dtype = store.operands(x, shape)
    options = _options(store, mask, dtype)
    return jaxnorm.instance_norm(
        as_input(x, dtype), scale, bias, axis=layer.feature_axes, **options
    )


def local_response_norm(layer: Any, x: ArrayLike) -> Array:
    x = as_array(layer, x)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        x = x.astype(jnp.float32)
    return jaxnorm.local_response_norm(
        x, size=layer.size, k=layer.k, alpha=layer.alpha, beta=layer.beta, axis=layer.axis
    )
