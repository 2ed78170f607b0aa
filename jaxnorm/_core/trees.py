"""Tracing the arrays of a pytree that holds other things too."""

import inspect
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


def with_its_object(fn: Any) -> Any:
    """A method as a pytree that holds its object, which can then be traced like an argument."""
    return jax.tree_util.Partial(fn.__func__, fn.__self__) if inspect.ismethod(fn) else fn
