"""What the wrappers do to one parameter of the layer that they wrap, in linen and NNX."""

import math
from collections.abc import Iterable
from typing import Any, NoReturn, get_args

import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.spec import Arrays, Shape, working_dtype
from jaxnorm._core.checks import AxesLike, Checker, check_integer
from jaxnorm._functional.lengths import kernel_axes, normalize_kernel, standardize_kernel
from jaxnorm._functional.spectral import Order, normalize_spectrally
from jaxnorm._modules.kernel_axes import is_auto
from jaxnorm._modules.store import feature_shape, output_dtype


def given_axes(wrapper: Any) -> AxesLike:
    return () if wrapper.feature_axes is None else wrapper.feature_axes


def _widened(kernel: Array, dtype: Any) -> Array:
    """So that the result is rounded only once, to `dtype`."""
    if kernel.dtype == dtype or not jnp.issubdtype(kernel.dtype, jnp.floating):
        return kernel
    return kernel.astype(working_dtype(kernel.dtype, dtype))


def refuse_to_do_nothing(wrapper: Any, paths: Iterable[Any]) -> NoReturn:
    """For a wrapper that changes none of the parameters at these `paths`."""
    cause = "none has two or more axes. Leave the wrapper out"
    if hasattr(wrapper, "variable_filter"):
        cause = "variable_filter picks none. Pass one that does, or leave the wrapper out"
    raise ValueError(
        f"{type(wrapper).__name__} changes nothing: of the layer's parameters {list(paths)}, "
        f"{cause}."
    )


def scale_shape(wrapper: Any, kernel: Array, axes: AxesLike) -> Shape:
    return feature_shape(wrapper, kernel, axes, "feature_axes")


def check_scale(wrapper: Any, kernel: Array, axes: AxesLike, scale: Array) -> None:
    """For a stored scale, which may have been trained with other axes than the layer tells."""
    if is_auto(wrapper) and scale.shape != (shape := scale_shape(wrapper, kernel, axes)):
        raise ValueError(
            f"{type(wrapper).__name__}: a scale has shape {scale.shape}, but its kernel of shape "
            f"{kernel.shape} has output features of shape {shape}. If it was trained with the last "
            "axis for the features, as was the default before jaxnorm 0.5.0, pass feature_axes=-1."
        )


def normalized(wrapper: Any, kernel: Array, axes: AxesLike, scale: Array | None) -> Array:
    dtype = output_dtype(wrapper.dtype, kernel, scale)
    return normalize_kernel(kernel, scale, axes, epsilon=wrapper.epsilon, dtype=dtype)


def standardized(wrapper: Any, kernel: Array, axes: AxesLike, scale: Array | None) -> Array:
    options = {"epsilon": wrapper.epsilon, "epsilon_rule": wrapper.epsilon_rule}
    options["dtype"] = output_dtype(wrapper.dtype, kernel, scale)
    return standardize_kernel(kernel, scale, axes, wrapper.fan_in, **options)


def has_spectrum(wrapper: Any, parameter: Array) -> bool:
    """Whether `SpectralNorm` applies."""
    name = type(wrapper).__name__
    check_integer(name, "n_steps", wrapper.n_steps, low=0)
    if wrapper.order not in (None, *get_args(Order)):
        raise ValueError(f"{name}: order is {wrapper.order!r}, but must be None, 'vu' or 'uv'.")
    if parameter.ndim < 2:
        return False
    if parameter.ndim > 2 and wrapper.error_on_non_matrix:
        raise ValueError(
            f"{name}: a parameter has shape {parameter.shape}, but error_on_non_matrix is True. "
            "Set it to False to read all axes but the last as one."
        )
    return True


def vector_shapes(wrapper: Any, kernel: Array, axes: AxesLike) -> dict[str, Shape]:
    """Of the vectors that `SpectralNorm` stores. As in Flax, each is one row.

    But where a layer tells other features than the last axis, `u` has the kernel's rank and size 1
    on the other axes. That sets it apart from a `u` of Flax's, which goes on meaning the last axis.
    """
    features = Checker(type(wrapper).__name__, kernel, "kernel").axes("feature_axes", axes)
    outputs = math.prod(kernel.shape[axis] for axis in features)
    u: Shape = (1, outputs)
    if is_auto(wrapper) and features != (kernel.ndim - 1,):
        u = tuple(n if axis in features else 1 for axis, n in enumerate(kernel.shape))
    return {"u": u} | ({"v": (1, kernel.size // outputs)} if wrapper.order else {})


def spectral_axes(wrapper: Any, kernel: Array, u: Array) -> AxesLike:
    """The output features that a stored `u` stands for."""
    if not is_auto(wrapper):
        return given_axes(wrapper)
    sizes = list(zip(u.shape, kernel.shape, strict=False))
    lies_along_kernel = u.ndim == kernel.ndim and all(m in (1, n) for m, n in sizes)
    if u.shape == (1, kernel.shape[-1]) or not lies_along_kernel:
        return -1
    return tuple(axis for axis, (m, n) in enumerate(sizes) if m == n)


def spectrally_normalized(
    wrapper: Any, kernel: Array, vectors: Arrays, *, update: bool
) -> tuple[Array, Arrays]:
    """The kernel, and the next vectors and `sigma`. Flax iterates always, PyTorch to `update`."""
    dtype = output_dtype(wrapper.dtype, kernel, vectors["u"])
    check = Checker(type(wrapper).__name__, _widened(kernel, dtype), "kernel")
    axes = spectral_axes(wrapper, kernel, vectors["u"])
    for name, shape in vector_shapes(wrapper, kernel, axes).items():
        if vectors[name].shape != shape:
            raise check.error(
                f"{name} has shape {vectors[name].shape}, but a kernel of shape {kernel.shape} "
                f"with feature_axes={wrapper.feature_axes} needs {shape}."
            )
    u = vectors["u"].reshape(scale_shape(wrapper, kernel, axes))
    if wrapper.order is None:
        new = normalize_spectrally(check, u, axes, wrapper.n_steps, wrapper.epsilon, "inside")
    else:
        v = vectors["v"].reshape([kernel.shape[i] for i in kernel_axes(check, axes)[1]])
        steps = wrapper.n_steps if update else 0
        new = normalize_spectrally(check, u, axes, steps, wrapper.epsilon, "max", v, wrapper.order)
    state = {name: getattr(new, name).reshape(old.shape) for name, old in vectors.items()}
    return new.kernel.astype(dtype), state | {"sigma": new.sigma.astype(u.dtype)}
