"""Finding one layer in Keras's weights, which have names in memory and numbers in a file."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxnorm.porting import _checkpoint
from jaxnorm.porting._checkpoint import Naming, Tensors

_RENORM = ("moving_stddev", "renorm_mean", "renorm_stddev")
_NUMBERED_KEY = re.compile(r"(?P<start>(?:(?P<path>.*)/)?vars/|)\d+")
# A file calls the layers of a list after their class, and numbers them afresh in each model.
_CLASS_PATH = re.compile(r"(?:^|/)(batch|layer|group|rms)_normalization(?:_\d+)?(?:/vars)?$")


class _Layout(NamedTuple):
    """A layer's variables in the order that Keras saves them, and the arguments behind that."""

    center: bool
    scale: bool
    names: tuple[str, ...]


def find_layer(
    where: str,
    weights: Any,
    prefix: str,
    *,
    center: bool | None,
    scale: bool | None,
    ignore: str | Sequence[str],
) -> tuple[Tensors, Naming]:
    _checkpoint.check_prefix(prefix)
    if hasattr(weights, "weights"):
        weights = weights.weights
    if isinstance(weights, list | tuple):
        tensors = _list_by_name(where, weights, prefix)
    else:
        tensors = _checkpoint.open_tensors(where, weights)

    matches = [match for key in tensors if (match := _NUMBERED_KEY.fullmatch(str(key)))]
    if not matches:
        spare = [f"{name}*" for name in _RENORM]
        namings = _namings(prefix)
        return tensors, _checkpoint.find_layer(where, tensors, namings, spare=spare, ignore=ignore)

    starts = {(match["path"] or "").strip("/"): match["start"] for match in matches}
    path = _resolve(where, weights, prefix, starts)
    count = max(int(m.string[m.end("start") :]) for m in matches if m["start"] == starts[path]) + 1
    keys = [f"{starts[path]}{number}" for number in range(count)]
    _checkpoint.require(where, tensors, keys)
    names = _layout(where, path or getattr(weights, "name", ""), count, center, scale).names
    ours = {name: key for name, key in zip(names, keys, strict=True) if name not in _RENORM}
    naming = Naming(starts[path].removesuffix("vars/"), ours)
    spare = [key.removeprefix(naming.start) for key in keys]
    return tensors, _checkpoint.find_layer(where, tensors, [naming], spare=spare, ignore=ignore)


def _namings(prefix: str) -> list[Naming]:
    names = ("beta", "moving_mean", "moving_variance")
    return [
        Naming.under(prefix, "/", *(name + ending for name in (scale, *names)))
        for scale, ending in [("gamma", ""), ("gamma", ":0"), ("scale", "")]
    ]


def _list_by_name(where: str, weights: Sequence[Any], prefix: str) -> Tensors:
    if not weights:
        raise ValueError(
            f"{where}: weights is empty. Build the layer first, by calling it. A layer without "
            "variables takes {}."
        )
    paths = [getattr(weight, "path", getattr(weight, "name", "")) for weight in weights]
    if not all(paths):  # plain arrays, from get_weights()
        return {str(number): weight for number, weight in enumerate(weights)}
    start = prefix.removesuffix("/") + "/" if prefix else ""
    counts = Counter(path for path in paths if path.startswith(start))
    layers = sorted({path.rpartition("/")[0] for path in counts})
    if max(counts.values(), default=0) > 1 or (not prefix and len(layers) > 1):
        raise ValueError(
            f"{where}: prefix={prefix!r} fits more than one layer, with the paths {layers}. Pass "
            "the layer itself, as in model.get_layer('encoder').get_layer('bn')."
        )
    keys = paths if prefix else [path.rpartition("/")[2] for path in paths]
    return dict(zip(keys, weights, strict=True))


def _resolve(where: str, weights: Any, prefix: str, starts: dict[str, str]) -> str:
    """The path of the numbered layer that `prefix` means."""
    wanted = prefix.strip("/").removesuffix("/vars")
    if wanted in starts:
        return wanted
    names = {path: _saved_name(weights, start) for path, start in starts.items()}
    fits = [path for path, name in names.items() if name == wanted]
    if not fits and not _CLASS_PATH.search(wanted):  # such a name may be another layer's path
        fits = [path for path in starts if path.endswith(f"/{wanted}")]
    if len(fits) > 1:
        raise ValueError(
            f"{where}: prefix={prefix!r} fits more than one layer. Pass one of {sorted(fits)}."
        )
    if not fits:
        layers = [f"{path} (named {name})" if name else path for path, name in names.items()]
        raise KeyError(
            f"{where}: weights has no layer {prefix!r}. Pass a whole path: a .weights.h5 file "
            "makes them from each layer's class and position, or its attribute, and not from its "
            f"name. {_checkpoint.listing(layers, wanted, 'layers')}"
        )
    return fits[0]


def _saved_name(weights: Any, start: str) -> str | None:
    """The layer's name, which an open file has and a flattened one has lost."""
    return weights[start].attrs.get("name") if start and hasattr(weights, "attrs") else None


def _layouts(kind: str | None) -> Iterator[_Layout]:
    """Every layout of a class of layer, or of them all."""
    if kind == "rms":
        yield _Layout(center=False, scale=True, names=("scale",))
        return
    for center, scale in itertools.product([True, False], repeat=2):
        parameters = ("scale",) * scale + ("bias",) * center
        if kind != "batch":
            yield _Layout(center, scale, parameters)
        if kind in ("batch", None):
            yield _Layout(center, scale, (*parameters, "mean", "var"))
            yield _Layout(center, scale, (*parameters, "mean", "var", *_RENORM))


def _layout(where: str, path: str, count: int, center: bool | None, scale: bool | None) -> _Layout:
    match = _CLASS_PATH.search(path)
    sized = [fit for fit in _layouts(match[1] if match else None) if len(fit.names) == count]
    fits = [fit for fit in sized if center in (None, fit.center) and scale in (None, fit.scale)]
    if len(fits) == 1:
        return fits[0]
    held = f"{where}: {repr(path) if path else 'weights'} holds {count} numbered variables"
    if not sized:
        raise ValueError(f"{held}, which fits no normalization layer. Pass one such layer.")
    choices = ", or ".join(
        f"center={fit.center}, scale={fit.scale} for {list(fit.names)}" for fit in sized
    )
    problem = "which is ambiguous" if fits else f"unlike a layer with {center=} and {scale=}"
    raise ValueError(f"{held}, {problem}. Pass the layer's own arguments: {choices}.")
