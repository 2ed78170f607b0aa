"""Finding one layer among a checkpoint's keys, and reading it into our variable tree."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm.porting import _tensors

Tensors = Mapping[str, Any]
Variables = dict[str, dict[str, Array]]
CountFor = Literal["linen", "nnx", "function"]

_COLLECTIONS = {"scale": "params", "bias": "params", "mean": "batch_stats", "var": "batch_stats"}
_COUNT_ADDRESSES = {
    "linen": ("finetune", "count"),
    "nnx": ("finetune", "finetune_count"),
    "function": ("batch_stats", "count"),
}
_KEYS_SHOWN = 12
_WRAPPER_KEY = r"weight_[gu]|parametrizations\.weight\.(original0|0\._u)"
_USE_WRAPPER = "The layer is under weight or spectral norm: read it with porting.torch.wrapper."


class Naming(NamedTuple):
    """A source's keys for one layer."""

    start: str  # what every key of the layer begins with
    keys: dict[str, str]  # by our name for the variable

    @classmethod
    def under(cls, prefix: str, separator: str, *names: str) -> "Naming":
        """For a layer whose scale, bias, mean and variance have these names."""
        check_prefix(prefix)
        start = prefix.removesuffix(separator) + separator if prefix else ""
        pairs = zip(_COLLECTIONS, names, strict=False)
        return cls(start, {ours: start + name for ours, name in pairs})


class _Safetensors(Mapping[str, Any]):
    """An open safetensors file, which has keys but no brackets."""

    def __init__(self, file: Any) -> None:
        self.file, self.names = file, file.keys()

    def __getitem__(self, key: str) -> Any:
        return self.file.get_tensor(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def check_prefix(prefix: Any) -> None:
    if not isinstance(prefix, str):
        raise TypeError(f"variables: prefix is {prefix!r}, but must be a string.")


def open_tensors(where: str, weights: Any) -> Tensors:
    """`weights` as a flat mapping. No tensor is read yet."""
    if hasattr(weights, "get_tensor"):
        return _Safetensors(weights)
    if hasattr(weights, "visit"):  # an HDF5 file or group
        paths: list[str] = []
        weights.visit(paths.append)
        return {path: weights[path] for path in paths if hasattr(weights[path], "dtype")}
    if not hasattr(weights, "keys"):
        raise TypeError(
            f"{where}: weights is a {type(weights).__name__}, but must map names to tensors. "
            "Load the checkpoint first."
        )
    return weights


def find_layer(
    where: str,
    tensors: Tensors,
    namings: Sequence[Naming],
    *,
    spare: Sequence[str],
    ignore: str | Sequence[str],
) -> Naming:
    """The naming that fits best, less the variables that the layer lacks.

    Args:
        where: The public function, for errors.
        tensors: The checkpoint.
        namings: The keys that the source may give our variables.
        spare: Patterns for what else the source saves under a layer, and we have no use for.
        ignore: The user's patterns for the same.
    """
    present = _keys(tensors)
    naming = max(namings, key=lambda naming: len(present.intersection(naming.keys.values())))
    found = {ours: key for ours, key in naming.keys.items() if key in present}
    if not found:
        wanted = list(naming.keys.values())
        names = [key.removeprefix(naming.start) for key in present if key.startswith(naming.start)]
        fix = _USE_WRAPPER if _is_wrapped(names) else listing(present, wanted[0])
        raise KeyError(f"{where}: weights has none of {wanted}. {fix}")
    if "mean" in found or "var" in found:
        require(where, tensors, [naming.keys["mean"], naming.keys["var"]])

    unread = _keys_of_layer(present, naming, namings) - set(found.values())
    patterns = [*spare, *([ignore] if isinstance(ignore, str) else ignore)]
    unknown = [
        key
        for key in sorted(unread)
        if not any(fnmatchcase(key.removeprefix(naming.start), pattern) for pattern in patterns)
    ]
    if unknown:
        raise _unknown_keys(where, unknown, naming)
    return Naming(naming.start, found)


def require(where: str, tensors: Tensors, keys: Iterable[str]) -> None:
    present = _keys(tensors)
    if missing := [key for key in keys if key not in present]:
        raise KeyError(f"{where}: weights lacks {missing}. {listing(present, missing[0])}")


def read_layer(
    where: str, tensors: Tensors, naming: Naming, shape: int | Sequence[int] | None
) -> Variables:
    arrays = {key: _tensors.widened(where, key, tensors[key]) for key in naming.keys.values()}
    if shape is not None:
        shape = _tensors.check_shape(where, shape)
        arrays = {key: _tensors.fitted(where, key, array, shape) for key, array in arrays.items()}
    shapes = {key: array.shape for key, array in arrays.items()}
    if len(set(shapes.values())) > 1:
        raise ValueError(
            f"{where}: the shapes are {shapes}, but a normalization layer's are all the same. "
            "Check the prefix: a linear or convolutional layer is not read here. If they are meant "
            "to broadcast, pass the features' shape as shape."
        )
    tree: Variables = {}
    for ours, key in naming.keys.items():
        tree.setdefault(_COLLECTIONS[ours], {})[ours] = jnp.asarray(arrays[key])
    return tree


def with_count(
    where: str, layer: Variables, tensors: Tensors, key: str, count_for: CountFor | None
) -> Variables:
    """`layer` with the count under `key` added where that API looks for it."""
    if count_for is None:
        return layer
    if count_for not in _COUNT_ADDRESSES:
        raise ValueError(
            f"{where}: count_for is {count_for!r}, but must be 'linen', 'nnx', 'function' or None."
        )
    if key not in _keys(tensors):
        raise KeyError(
            f"{where}: count_for needs {key!r}, which weights lacks. Add it, with the number of "
            "batches seen, or leave count_for out to start a new average."
        )
    saved = _tensors.as_numpy(tensors[key])
    if saved.size != 1 or not saved.item() >= 0:
        raise ValueError(f"{where}: {key!r} is {saved}, but must be one count of batches.")
    count = jnp.asarray(int(min(saved.item(), np.iinfo(np.int32).max)), jnp.int32)
    collection, name = _COUNT_ADDRESSES[count_for]
    return layer | {collection: layer.get(collection, {}) | {name: count}}


def listing(present: Collection[str], wanted: str, noun: str = "keys") -> str:
    """The checkpoint's keys, or those nearest to `wanted` if there are many."""
    keys = sorted(present)
    if len(keys) <= _KEYS_SHOWN:
        return f"It holds {keys}."
    nearest = difflib.get_close_matches(wanted, keys, _KEYS_SHOWN, cutoff=0)
    return f"Of its {len(keys)} {noun}, the nearest are {nearest}."


def _keys(tensors: Tensors) -> set[str]:
    return set(map(str, tensors.keys()))


def _keys_of_layer(present: set[str], naming: Naming, namings: Sequence[Naming]) -> set[str]:
    """The keys that belong to the layer, whether we know them or not."""
    under = {key for key in present if key.startswith(naming.start)}
    if naming.start.endswith("_"):
        # Underscores also occur inside names: bn_1_s belongs to the layer bn_1, and not to bn.
        parameters = {"w"} | {
            other.keys[ours].removeprefix(other.start)
            for other in namings
            for ours in ("scale", "bias")
        }
        rests = {key: key.removeprefix(naming.start) for key in under}
        splits = (rest.rpartition("_") for rest in rests.values())
        siblings = tuple(f"{stem}_" for stem, _, name in splits if stem and name in parameters)
        under = {
            key
            for key, rest in rests.items()
            if not f"{rest}_".startswith(siblings) and not re.search("[./]", rest)
        }
    return under | present.intersection(key for other in namings for key in other.keys.values())


def _is_wrapped(names: Iterable[str]) -> bool:
    return any(re.fullmatch(_WRAPPER_KEY, name) for name in names)


def _unknown_keys(where: str, unknown: list[str], naming: Naming) -> ValueError:
    shown = unknown[:_KEYS_SHOWN]
    names = [key.removeprefix(naming.start) for key in shown]
    if _is_wrapped(names):
        fix = _USE_WRAPPER
    elif any(name.endswith(("_orig", "_mask")) for name in names):
        fix = "The layer is pruned: call torch.nn.utils.prune.remove on it before saving."
    elif any(name.startswith("parametrizations.") for name in names):
        fix = "Call torch.nn.utils.parametrize.remove_parametrizations on the layer before saving."
    else:
        fix = (
            f"If they are its variables, rename them among {list(naming.keys.values())}. If they "
            f"are no part of the normalization, pass ignore={names}."
        )
    return ValueError(f"{where}: the layer has keys that we do not know, {shown}. {fix}")
