"""Brings checked arrays into the shapes that a `Spec` describes."""

from jax import Array

from jaxnorm._backends.spec import Spec, working_dtype


def spread(spec: Spec, x: Array, parameter: Array) -> Array:
    """An array of the features' shape or of the rank of `x`, in that rank and the working dtype."""
    parameter = parameter.astype(working_dtype(x.dtype, spec.dtype))
    return parameter if parameter.ndim == x.ndim else parameter.reshape(spec.params_shape(x.shape))


def split_axis(array: Array, axis: int, outer: int, inner: int) -> Array:
    """Splits `axis` in two. An axis of size 1, which broadcasts, becomes two of size 1."""
    sizes = (1, 1) if array.shape[axis] == 1 else (outer, inner)
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])
