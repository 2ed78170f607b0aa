"""What only the pickles of earlier releases need: each names the module of all that it holds."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

from jaxnorm._functional import batch, lengths, running_moments

_MOVED = {
    "_functional.fold": batch,
    "_functional.renorm": batch,
    "_functional.standardize": running_moments,
    "_functional.weights": lengths,
    "linen._recognized": sys.modules[__name__],
    "nnx._recognized": sys.modules[__name__],
    "_fuse.program": sys.modules[__name__],
    "_fuse.rewriting": sys.modules[__name__],
    "_fuse.transform": sys.modules[__name__],
    "nnx._fuse": sys.modules[__name__],
}
sys.modules.update({f"jaxnorm.{old}": new for old, new in _MOVED.items()})


def run_recognized(*args: Any, **kwargs: Any) -> NoReturn:
    """The adapter of a hand-written norm in a patched model of format 3. It runs its own code."""
    raise AssertionError("`patch` never calls this adapter")


def _fused_before(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(
        "This function was fused by jaxnorm 0.4.0 and then pickled. Fuse it again: "
        "jaxnorm.fuse(function.__wrapped__)."
    )


# What cloudpickle names in such a function.
fuse = _pure = _trace = _warn = Program = Rewritten = _fused_before
P, R = ParamSpec("P"), TypeVar("R")


class LaterRunningOptions:
    """Those that a pickled `RunningNorm` may lack."""

    center: bool = True
    nonfinite: Any = "value"


class LaterSpectralOptions:
    """Those that a pickled `SpectralNorm` may lack."""

    feature_axes: Any = -1
    order: Any = None


def convert_tables(wrapper: Any, by_path: Callable[[Any], Any]) -> None:
    """In format 2, an NNX wrapper's tables are dicts with tuples for keys."""
    for name in ("scales", "batch_stats"):
        if isinstance(table := vars(wrapper).get(name), dict):
            vars(wrapper)[name] = by_path(table)
