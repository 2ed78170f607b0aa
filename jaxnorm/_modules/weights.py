"""What the wrappers do to one parameter of the layer that they wrap, in linen and NNX."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.spec import Shape, working_dtype
from jaxnorm._core.checks import AxesLike, Checker, check_integer
from jaxnorm._functional.lengths import standardize_weights, weight_norm
from jaxnorm._functional.spectral import Spectral, normalize_spectrally
from jaxnorm._modules.store import feature_shape, output_dtype


def _axes(wrapper: Any) -> AxesLike:
    return () if wrapper.feature_axes is None else wrapper.feature_axes


def _widened(kernel: Array, dtype: Any) -> Array:
    """So that the result is rounded only once, to `dtype`."""
    if kernel.dtype == dtype or not jnp.issubdtype(kernel.dtype, jnp.floating):
        return kernel
    return kernel.astype(working_dtype(kernel.dtype, dtype))


def warn_of_nothing(wrapper: Any, paths: Iterable[Any]) -> None:
    """For a wrapper that changes none of the parameters at these `paths`."""
    has_filter = hasattr(wrapper, "variable_filter")
    if has_filter or wrapper.n_steps > 0:
        cause = "variable_filter picks none" if has_filter else "none has two or more axes"
        warnings.warn(
            f"{type(wrapper).__name__} changes nothing: of the layer's parameters {list(paths)}, "
            f"{cause}.",
            stacklevel=3,
        )


def scale_shape(wrapper: Any, kernel: Array) -> Shape:
    return feature_shape(wrapper, kernel, _axes(wrapper), "feature_axes")


def normalized(wrapper: Any, kernel: Array, scale: Array | None) -> Array:
    dtype = output_dtype(wrapper.dtype, kernel, scale)
    kernel = _widened(kernel, dtype)
    return weight_norm(kernel, scale, axis=_axes(wrapper), epsilon=wrapper.epsilon).astype(dtype)


def standardized(wrapper: Any, kernel: Array, scale: Array | None) -> Array:
    dtype = output_dtype(wrapper.dtype, kernel, scale)
    return standardize_weights(
        _widened(kernel, dtype),
        scale,
        axis=_axes(wrapper),
        epsilon=wrapper.epsilon,
        epsilon_rule=wrapper.epsilon_rule,
        fan_in=wrapper.fan_in,
    ).astype(dtype)


def has_spectrum(wrapper: Any, parameter: Array) -> bool:
    """Whether `SpectralNorm` applies. As in Flax, `n_steps=0` turns it off."""
    name = type(wrapper).__name__
    if parameter.ndim < 2 or check_integer(name, "n_steps", wrapper.n_steps) < 1:
        return False
    if parameter.ndim > 2 and wrapper.error_on_non_matrix:
        raise ValueError(
            f"{name}: a parameter has shape {parameter.shape}, but error_on_non_matrix is True. "
            "Set it to False to read all axes but the last as one."
        )
    return True


def u_shape(wrapper: Any, kernel: Array) -> Shape:
    """As in Flax, one row."""
    return 1, math.prod(scale_shape(wrapper, kernel))


def spectrally_normalized(wrapper: Any, kernel: Array, u: Array) -> Spectral:
    """With Flax's shape of `u`, and Flax's rule for epsilon."""
    dtype = output_dtype(wrapper.dtype, kernel, u)
    check = Checker(type(wrapper).__name__, _widened(kernel, dtype), "kernel")
    if u.shape != u_shape(wrapper, kernel):
        raise check.error(
            f"u has shape {u.shape}, but a kernel of shape {kernel.shape} with feature_axes="
            f"{wrapper.feature_axes} needs {u_shape(wrapper, kernel)}."
        )
    start, steps = u.reshape(scale_shape(wrapper, kernel)), wrapper.n_steps
    new = normalize_spectrally(check, start, _axes(wrapper), steps, wrapper.epsilon, "inside")
    return Spectral(new.kernel.astype(dtype), new.u.reshape(u.shape), new.sigma.astype(u.dtype))
