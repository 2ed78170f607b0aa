"""Applying `RunningMoments` to data, and undoing that."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.spec import working_dtype
from jaxnorm._core.options import check_scalar
from jaxnorm._functional.running_moments import RunningMoments, check_moments, match

Formula = Callable[[Array, Array, Array], Array]  # of a leaf, its mean and its deviation


def _map(layer: str, name: str, data: Any, moments: Any, epsilon: float, formula: Formula) -> Any:
    moments = check_moments(layer, moments)
    epsilon = check_scalar(layer, "epsilon", epsilon, low=0)
    structure: Any
    results, structure = jax.tree.flatten(data)
    means, variances = jax.tree.leaves(moments.mean), jax.tree.leaves(moments.var)
    for leaf, mean, var in zip(match(layer, name, data, moments), means, variances, strict=True):
        x = leaf.check.x
        wide = working_dtype(x.dtype, mean.dtype)
        mean, var = (jnp.expand_dims(a, range(len(leaf.batch_shape))) for a in (mean, var))
        with jax.named_scope(layer):
            deviation = jnp.sqrt(var.astype(wide) + jnp.asarray(epsilon, wide))
            y = formula(x.astype(wide), mean.astype(wide), deviation)
        results[leaf.position] = y.astype(x.dtype)
    return structure.unflatten(results)


def standardize(
    x: Any, moments: RunningMoments, *, epsilon: float = 1e-8, clip: float | None = None
) -> Any:
    """`(x - mean) / sqrt(var + epsilon)` for each leaf that has moments, in that leaf's dtype.

    Args:
        x: Like the example of `init_moments`, with any leading axes. Leaves whose example was an
            integer pass through.
        moments: The running moments.
        epsilon: Keeps the divisor from zero.
        clip: If given, results are limited to between `-clip` and `clip`.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        moments = jaxnorm.update_moments(jaxnorm.init_moments(0.0), jnp.array([1.0, 5.0]))
        y = jaxnorm.standardize(jnp.array([5.0, 99.0]), moments, clip=10)
        assert jnp.allclose(y, jnp.array([1.0, 10.0]))
        ```
    """
    if clip is not None:
        clip = check_scalar("standardize", "clip", clip, low=0)

    def formula(x: Array, mean: Array, deviation: Array) -> Array:
        y = (x - mean) / deviation
        if clip is None:
            return y
        limit = jnp.asarray(clip, y.dtype)
        return jnp.clip(y, -limit, limit)

    return _map("standardize", "x", x, moments, epsilon, formula)


def unstandardize(y: Any, moments: RunningMoments, *, epsilon: float = 1e-8) -> Any:
    """`y * sqrt(var + epsilon) + mean`, which undoes `standardize` where that did not clip.

    Args:
        y: Like the example of `init_moments`, with any leading axes.
        moments: The running moments.
        epsilon: The one that `standardize` was given.
    """

    def formula(y: Array, mean: Array, deviation: Array) -> Array:
        return y * deviation + mean

    return _map("unstandardize", "y", y, moments, epsilon, formula)
