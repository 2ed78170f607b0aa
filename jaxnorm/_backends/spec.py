"""Static descriptions of the work that a backend is asked to do."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import jax.numpy as jnp
import numpy as np

Activation = Literal["relu", "silu"]
Axes = tuple[int, ...]
Shape = tuple[int, ...]


def working_dtype(*dtypes: Any) -> np.dtype:
    """The narrowest dtype of at least single precision that holds all of `dtypes`."""
    double = any(jnp.finfo(dtype).bits == 64 for dtype in dtypes)
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in dtypes):
        return np.dtype(np.complex128 if double else np.complex64)
    return np.dtype(np.float64 if double else np.float32)


@dataclass(frozen=True)
class Spec:
    """A normalization by mean and variance.

    Every operand has the rank of `x`. Statistics have size 1 on the `reduced` axes. Parameters
    have size 1 off the `features` axes, and may have size 1 on them, where `vmap` shares them.
    Both come in the working dtype of `x` and `y`.
    """

    reduced: Axes
    features: Axes
    epsilon: float
    dtype: np.dtype  # of y
    center: bool = True  # False for RMS norm: the mean is zero and var is the mean square
    activation: Activation | None = None

    def stats_shape(self, shape: Shape) -> Shape:
        return tuple(1 if axis in self.reduced else n for axis, n in enumerate(shape))

    def params_shape(self, shape: Shape) -> Shape:
        return tuple(n if axis in self.features else 1 for axis, n in enumerate(shape))

    def mapped(self) -> Self:
        """The same work on a stack of problems, each with its own parameter gradients."""
        return replace(
            self,
            reduced=tuple(axis + 1 for axis in self.reduced),
            features=(0, *(axis + 1 for axis in self.features)),
        )


@dataclass(frozen=True)
class WindowSpec:
    """A local response normalization over channels `i - before` to `i + after`."""

    axis: int
    before: int
    after: int
    k: float
    alpha: float
    beta: float

    def mapped(self) -> Self:
        """The same work on a stack of problems."""
        return replace(self, axis=self.axis + 1)
