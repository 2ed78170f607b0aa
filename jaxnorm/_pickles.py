"""What only the pickles of earlier releases need: each names the module of all that it holds."""

import sys
from typing import Any, NoReturn

from jaxnorm._functional import batch, lengths, running_moments


def run_recognized(*args: Any, **kwargs: Any) -> NoReturn:
    """The adapter of a hand-written norm in a model that 0.3.0 patched. It runs its own code."""
    raise AssertionError("`patch` never calls this adapter")


_MOVED = {
    "_functional.fold": batch,
    "_functional.renorm": batch,
    "_functional.standardize": running_moments,
    "_functional.weights": lengths,
    "linen._recognized": sys.modules[__name__],
    "nnx._recognized": sys.modules[__name__],
}
sys.modules.update({f"jaxnorm.{old}": new for old, new in _MOVED.items()})
