"""The pieces of our options that several sources need."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxnorm._core.checks import check_constant, check_integer

Options = dict[str, Any]


def module_options(use_scale: bool = True, use_bias: bool = True, **initial: Any) -> Options:
    """The options that only modules have, each left out unless it departs from the default.

    `initial` holds initial values by variable name, where `None` is the default.
    """
    switches = {"use_scale": use_scale, "use_bias": use_bias}
    options: Options = {name: False for name, used in switches.items() if not used}
    for name, value in initial.items():
        default = 1 if name in ("scale", "var") else 0
        if value is not None and not (isinstance(value, int | float) and value == default):
            options[f"{name}_init"] = value
    return options


def dtype_options(where: str, dtype: Any) -> Options:
    """For a layer whose parameters and result both have `dtype`."""
    if dtype is None:
        return {}
    try:
        is_float = jnp.issubdtype(jnp.dtype(dtype), jnp.inexact)
    except TypeError:
        is_float = False
    if not is_float:
        raise TypeError(f"{where}: dtype is {dtype!r}, but must be floating point, or None.")
    dtype = jnp.dtype(dtype)
    if dtype == jnp.float32:
        return {"param_dtype": dtype}
    # Checkpoints are widened as they load, so the result's dtype cannot be left to promotion.
    return {"param_dtype": dtype, "dtype": dtype}


def check_names(where: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuses what `**kwargs` caught by mistake."""
    if unknown := [name for name in given if name not in known]:
        raise TypeError(
            f"{where}: unexpected arguments {unknown}. Check that this is the function for the "
            "layer's class, and leave out those that do not change its result."
        )


def count_axes(where: str, name: str, shape: int | Sequence[int] | None) -> int:
    """How many feature axes a source's size argument describes. Without one, a single axis."""
    if shape is None:
        return 1
    sizes = shape if isinstance(shape, Sequence) else [shape]
    if not sizes:
        raise ValueError(f"{where}: {name} is empty, but must hold at least one size.")
    return len([check_integer(where, name, size, low=0) for size in sizes])


def averaged_window(
    where: str, size: int, alpha: float, beta: float, k: float, *, extra_before: bool = False
) -> Options:
    """LRN over exactly `size` channels, with `alpha` divided by `size`."""
    size = check_integer(where, "size", size, low=1)
    reach = ((size - 1) // 2, size // 2)
    window = size if size % 2 else reach[::-1] if extra_before else reach
    alpha = check_constant(where, "alpha", alpha) / size
    return {"size": window, "k": k, "alpha": alpha, "beta": beta}
