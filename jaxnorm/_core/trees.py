"""Tracing the arrays of a pytree that holds other things too."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays and `ShapeDtypeStruct`s in `tree`, and a function that puts others there."""
    leaves, structure = jax.tree.flatten(tree)
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}
    places, others = list(arrays), [None if i in arrays else leaf for i, leaf in enumerate(leaves)]

    def rebuild(arrays: Sequence[Any]) -> Any:
        filled = dict(enumerate(others)) | dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(structure, filled.values())

    return list(arrays.values()), rebuild
