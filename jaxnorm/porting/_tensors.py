"""One tensor of any framework, as a NumPy array of our dtype and shape."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnorm._core.checks import check_integer


def as_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):  # PyTorch's, which NumPy refuses in bfloat16 or with a gradient
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
    array = np.asarray(tensor)
    # HDF5 and .npz files have no bfloat16, and hold each such value as two opaque bytes.
    return array.view(jnp.bfloat16) if array.dtype == np.dtype("V2") else array


def widened(where: str, key: str, tensor: Any) -> np.ndarray:
    """A copy in float32 or wider."""
    array = as_numpy(tensor)
    if array.dtype == object:
        raise TypeError(
            f"{where}: {key!r} is a {type(tensor).__name__}, but must be an array of numbers. "
            "Convert it with its framework's own function."
        )
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{where}: {key!r} has dtype {array.dtype}, but must be floating point.")
    # astype copies: JAX may otherwise share memory that the source goes on updating in place.
    return array.astype(np.float64 if array.itemsize > 4 else np.float32)


def check_shape(where: str, shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Sequence) else [shape]
    return tuple(check_integer(where, "shape", size, low=0) for size in sizes)


def fitted(where: str, key: str, array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`array` in `shape`: with axes of size 1 added or dropped, or else broadcast."""
    if array.squeeze().shape == tuple(size for size in shape if size != 1):
        return array.reshape(shape)
    leading = (1,) * (array.ndim - len(shape))
    try:
        return np.broadcast_to(array, leading + shape).reshape(shape)
    except ValueError:
        raise ValueError(
            f"{where}: {key!r} has shape {array.shape}, which does not fit shape={shape}. Pass "
            "the sizes of the input's feature axes."
        ) from None
