"""A call of `RunningNorm`, in linen and NNX."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Shape
from jaxnorm._backends.xla.values import clean_overflow, clean_padding
from jaxnorm._core.checks import Checker, is_no_mask, is_unchecked, spoil_unless_mask
from jaxnorm._functional.running_moments import RunningMoments, init_moments, standardize
from jaxnorm._functional.update_moments import update_moments
from jaxnorm._modules.store import as_inexact, output_dtype


def first_moments(shape: Shape, dtype: Any) -> RunningMoments:
    return init_moments(jax.ShapeDtypeStruct(shape, dtype))


def running_norm(
    layer: Any, moments: RunningMoments, x: Array, mask: ArrayLike | None, *, update: bool
) -> tuple[Array, RunningMoments]:
    """`x` standardized, by moments that have first absorbed it if `update`, and those moments."""
    dtype = output_dtype(layer.dtype, x, jnp.zeros((), jnp.float32))
    check = Checker(type(layer).__name__, as_inexact(x, dtype))
    features = check.axes("axis", layer.axis)
    check.per_feature("the running mean", moments.mean, features)
    last = tuple(range(-len(features), 0))  # where the functions want the features
    x = jnp.moveaxis(check.x, features, last)
    valid = None
    if mask is not None:
        valid = jnp.moveaxis(check.mask(mask, counts=False), features, last)
        if is_unchecked(mask):
            valid &= ~is_no_mask(jnp.asarray(mask), counts=False)
    if update:
        options = {"axis_name": layer.axis_name, "nonfinite": layer.nonfinite}
        moments = update_moments(moments, x, mask=valid, **options)
    x = clean_padding(x.astype(output_dtype(None, x, moments.mean)), valid)
    y = standardize(x, moments, epsilon=layer.epsilon, clip=layer.clip, center=layer.center)
    y = jnp.moveaxis(clean_overflow(y.astype(dtype), valid, y.dtype), last, features)
    if is_unchecked(mask):  # a bad one spoils y, and has updated nothing
        y = spoil_unless_mask(y, mask, counts=False)
    return y, moments
