"""The modules' options that the functions do not take as they are."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.nn import initializers
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Shape
from jaxnorm._core.checks import AxesLike, check_integer, check_integers
from jaxnorm._functional.batch import renorm_schedule

Init = Callable[..., Any] | ArrayLike
Limit = Callable[[Array], ArrayLike] | ArrayLike


class _Default(int):
    """An int that can be told from an equal one that the user passed."""


class _DefaultAxes(tuple[int, ...]):
    """Likewise for a tuple."""


class _DefaultScale:
    """Flax's `ones`, but it can be told from a `ones` that the user passed."""

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        return initializers.ones(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _DefaultScale) or other is initializers.ones

    def __hash__(self) -> int:
        return hash(initializers.ones)

    def __repr__(self) -> str:
        return "ones"


LAST_AXIS = _Default(-1)
UNIT_GAIN = _DefaultScale()


def scale_initializer(init: Init, scale_offset: float) -> Init:
    """By default the scale starts where the gain, `scale + scale_offset`, is 1."""
    return 1 - scale_offset if isinstance(init, _DefaultScale) and scale_offset else init


def initial_value(name: str, init: Init, key: Array | None, shape: Shape, dtype: Any) -> Any:
    """The first value of the variable `name`, from an initializer, a number or an array."""
    if callable(init):
        return init(key, shape, dtype)
    if isinstance(init, float) and math.isinf(init):
        raise ValueError(f"{name}_init is {init}, but must be finite.")
    value = jnp.asarray(init, dtype)
    if value.shape not in ((), shape):
        raise ValueError(
            f"{name}_init has shape {value.shape}, but the features have shape {shape}. Pass an "
            "array of that shape, a number or an initializer."
        )
    return jnp.full(shape, value, value.dtype)


def are_default_moments(mean_init: Init, var_init: Init) -> bool:
    inits = (mean_init, var_init)
    return all(isinstance(init, int | float) for init in inits) and inits == (0, 1)


def resolve_axis(layer: str, axis: AxesLike | None, **given: AxesLike) -> dict[str, AxesLike]:
    """Flax's `feature_axes` and `reduction_axes`, with `axis` in place of those left out.

    Those still count as left out, so they follow `axis` when a linen module is cloned.
    """
    default: AxesLike = LAST_AXIS
    if axis is not None:
        axes = check_integers(layer, "axis", axis)
        default = _DefaultAxes(axes) if isinstance(axis, Iterable) else _Default(axis)
    left_out = [name for name, v in given.items() if isinstance(v, _Default | _DefaultAxes)]
    resolved = given | dict.fromkeys(left_out, default)
    if axis is not None and check_integers(layer, "feature_axes", resolved["feature_axes"]) != axes:
        raise ValueError(
            f"{layer}: axis={axis} and feature_axes={given['feature_axes']} both name the feature "
            "axes. Pass one of them."
        )
    return resolved


def as_tuples(value: Any) -> Any:
    """`value` with tuples for its lists, so that it can be hashed."""
    return tuple(map(as_tuples, value)) if type(value) in (list, tuple, _DefaultAxes) else value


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
