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
from jaxnorm._modules.store import feature_shape, output_dtype


def _axes(wrapper: Any) -> AxesLike:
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


def scale_shape(wrapper: Any, kernel: Array) -> Shape:
    return feature_shape(wrapper, kernel, _axes(wrapper), "feature_axes")


def normalized(wrapper: Any, kernel: Array, scale: Array | None) -> Array:
    dtype = output_dtype(wrapper.dtype, kernel, scale)
    return normalize_kernel(kernel, scale, _axes(wrapper), epsilon=wrapper.epsilon, dtype=dtype)


def standardized(wrapper: Any, kernel: Array, scale: Array | None) -> Array:
    options = {"epsilon": wrapper.epsilon, "epsilon_rule": wrapper.epsilon_rule}
    options["dtype"] = output_dtype(wrapper.dtype, kernel, scale)
    return standardize_kernel(kernel, scale, _axes(wrapper), wrapper.fan_in, **options)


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


def vector_shapes(wrapper: Any, kernel: Array) -> dict[str, Shape]:
    """Of the vectors that `SpectralNorm` stores. As in Flax, each is one row."""
    outputs = math.prod(scale_shape(wrapper, kernel))
    return {"u": (1, outputs)} | ({"v": (1, kernel.size // outputs)} if wrapper.order else {})


def spectrally_normalized(
    wrapper: Any, kernel: Array, vectors: Arrays, *, update: bool
) -> tuple[Array, Arrays]:
    """The kernel, and the next vectors and `sigma`. Flax iterates always, PyTorch to `update`."""
    dtype = output_dtype(wrapper.dtype, kernel, vectors["u"])
    check = Checker(type(wrapper).__name__, _widened(kernel, dtype), "kernel")
    for name, shape in vector_shapes(wrapper, kernel).items():
        if vectors[name].shape != shape:
            raise check.error(
                f"{name} has shape {vectors[name].shape}, but a kernel of shape {kernel.shape} "
                f"with feature_axes={wrapper.feature_axes} needs {shape}."
            )
    u, axes = vectors["u"].reshape(scale_shape(wrapper, kernel)), _axes(wrapper)
    if wrapper.order is None:
        new = normalize_spectrally(check, u, axes, wrapper.n_steps, wrapper.epsilon, "inside")
    else:
        v = vectors["v"].reshape([kernel.shape[i] for i in kernel_axes(check, axes)[1]])
        steps = wrapper.n_steps if update else 0
        new = normalize_spectrally(check, u, axes, steps, wrapper.epsilon, "max", v, wrapper.order)
    state = {name: getattr(new, name).reshape(old.shape) for name, old in vectors.items()}
    return new.kernel.astype(dtype), state | {"sigma": new.sigma.astype(u.dtype)}
