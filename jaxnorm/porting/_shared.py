"""What the sources have in common: the pieces of our options and of our variable tree."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._core.checks import check_constant, check_integer

Options = dict[str, Any]
Variables = dict[str, dict[str, Array]]

_COLLECTIONS = {"scale": "params", "bias": "params", "mean": "batch_stats", "var": "batch_stats"}
_KEYS_SHOWN = 12


def module_options(
    use_scale: bool = True, use_bias: bool = True, dtype: Any = None, **initial: Any
) -> Options:
    """The options that only modules have, each left out unless it departs from the default.

    `initial` holds initial values by variable name, where `None` is the default.
    """
    switches = {"use_scale": use_scale, "use_bias": use_bias}
    options: Options = {name: False for name, used in switches.items() if not used}
    if dtype is not None:
        options["param_dtype"] = jnp.dtype(dtype)
    for name, value in initial.items():
        default = 1 if name in ("scale", "var") else 0
        if value is not None and not (isinstance(value, int | float) and value == default):
            options[f"{name}_init"] = value
    return options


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


def keys_under(prefix: str, separator: str, *names: str) -> dict[str, str]:
    """The keys of a layer whose scale, bias, mean and variance have these names."""
    if not isinstance(prefix, str):
        raise TypeError(f"variables: prefix is {prefix!r}, but must be a string.")
    start = prefix.removesuffix(separator) + separator if prefix else ""
    return {ours: start + name for ours, name in zip(_COLLECTIONS, names, strict=False)}


def read_layer(
    where: str, weights: Any, namings: Sequence[Mapping[str, str]], *, complete: bool = False
) -> Variables:
    """One layer's variables.

    Args:
        where: The public function, for errors.
        weights: A mapping from keys to tensors, or an open safetensors file.
        namings: The keys that the source may give our variables. The one that fits best counts.
        complete: Whether every key of the naming has to be there.
    """
    if not hasattr(weights, "keys"):
        raise TypeError(
            f"{where}: weights is a {type(weights).__name__}, but must map names to tensors. "
            "Load the checkpoint first."
        )
    present = set(weights.keys())
    naming = max(namings, key=lambda naming: len(present.intersection(naming.values())))
    found = {ours: key for ours, key in naming.items() if key in present}
    has_stats = "mean" in found or "var" in found
    required = naming if complete else ("mean", "var") if has_stats else ()
    if missing := [naming[ours] for ours in required if ours in naming and ours not in found]:
        raise KeyError(f"{where}: weights lacks {missing}. {_listing(present, missing[0])}")
    if not found:
        wanted = list(naming.values())
        raise KeyError(f"{where}: weights has none of {wanted}. {_listing(present, wanted[0])}")

    read = weights.get_tensor if hasattr(weights, "get_tensor") else weights.__getitem__
    arrays = {ours: _widened(where, key, read(key)) for ours, key in found.items()}
    shapes = {found[ours]: array.shape for ours, array in arrays.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(
            f"{where}: the shapes are {shapes}, but a normalization layer's are all the same."
        )
    tree: Variables = {}
    for ours, array in arrays.items():
        tree.setdefault(_COLLECTIONS[ours], {})[ours] = array
    return tree


def _listing(present: set[Any], wanted: str) -> str:
    """The checkpoint's keys, or those nearest to `wanted` if there are many."""
    keys = sorted(map(str, present))
    if len(keys) <= _KEYS_SHOWN:
        return f"It holds {keys}."
    nearest = difflib.get_close_matches(wanted, keys, _KEYS_SHOWN, cutoff=0)
    return f"Of its {len(keys)} keys, the nearest are {nearest}."


def _widened(where: str, key: str, tensor: Any) -> Array:
    """A copy in float32 or wider."""
    if hasattr(tensor, "detach"):  # PyTorch's, which NumPy refuses in bfloat16 or with a gradient
        tensor = tensor.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
    array = np.asarray(tensor)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{where}: {key!r} has dtype {array.dtype}, but must be floating point.")
    # astype copies: JAX may otherwise share memory that the source goes on updating in place.
    return jnp.asarray(array.astype(np.float64 if array.itemsize > 4 else np.float32))
