"""The modules' options that the functions do not take as they are."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Shape
from jaxnorm._core.checks import AxesLike, check_integer
from jaxnorm._functional.renorm import renorm_schedule

Init = Callable[..., Any] | ArrayLike
Limit = Callable[[Array], ArrayLike] | ArrayLike


class _Default(int):
    """An int that can be told from an equal one that the user passed."""


LAST_AXIS = _Default(-1)


def initial_value(name: str, init: Init, key: Array | None, shape: Shape, dtype: Any) -> Any:
    """The first value of the variable `name`, from an initializer, a number or an array."""
    if callable(init):
        return init(key, shape, dtype)
    value = jnp.asarray(init, dtype)
    if value.shape not in ((), shape):
        raise ValueError(
            f"{name}_init has shape {value.shape}, but the features have shape {shape}. Pass an "
            "array of that shape, a number or an initializer."
        )
    return jnp.full(shape, value, value.dtype)


def resolve_axis(axis: AxesLike | None, **given: AxesLike) -> dict[str, AxesLike]:
    """Flax's `feature_axes` and `reduction_axes`, with `axis` in place of those left out."""
    if axis is None:
        return given
    resolved = {name: axis if isinstance(v, _Default) else v for name, v in given.items()}
    if as_tuples(resolved["feature_axes"]) != as_tuples(axis):
        raise ValueError(
            f"axis={axis} and feature_axes={given['feature_axes']} both name the feature axes. "
            "Pass one of them."
        )
    return resolved


def as_tuples(value: Any) -> Any:
    """`value` with tuples for its lists, so that it can be hashed."""
    return tuple(map(as_tuples, value)) if type(value) in (list, tuple) else value


def count_groups(channels: int, num_groups: int | None, group_size: int | None) -> int:
    """The number of groups, from whichever of the two options is set."""
    if (num_groups is None) == (group_size is None):
        raise ValueError(
            f"GroupNorm: num_groups is {num_groups} and group_size is {group_size}, but exactly "
            "one must be set. With group_size, pass num_groups=None."
        )
    name, value = ("num_groups", num_groups) if group_size is None else ("group_size", group_size)
    divisor = check_integer("GroupNorm", name, value, low=1)
    if channels % divisor:
        raise ValueError(
            f"GroupNorm: {name}={divisor} does not divide the {channels} channels. Pass a "
            "divisor, or axis=1 for channels-first input."
        )
    return divisor if group_size is None else channels // divisor


def paper_rmax(step: Array) -> Array:
    return renorm_schedule(step)[0]


def paper_dmax(step: Array) -> Array:
    return renorm_schedule(step)[1]
