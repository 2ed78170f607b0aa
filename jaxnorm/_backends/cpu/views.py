"""Matches the axes of a call to the view of `x` that a kernel takes."""

import math
import re
from typing import NamedTuple

from jaxnorm._backends.spec import Shape, Spec, WindowSpec

# An axis is spanned by the parameters (f), reduced (r), both (w) or neither (o). One of size 1
# is anything (.). Each group of a pattern is merged into one size. The first, "problems", is for
# leading axes on which the parameters' gradients are kept apart, as under vmap.
_PATTERNS = {
    "rows": "([f.]*)([o.]*)(w[w.]*)",
    "columns": "([f.]*)([o.]*)(w[w.]*)(o[o.]*)",
    "channels": "([f.]*?)([o.]*)([r.]*)([f.]*)([w.]*)([r.]*)",
}


class View(NamedTuple):
    kernel: str
    sizes: Shape
    problem_axes: int  # how many leading axes make up sizes[0]


def find_view(spec: Spec, shape: Shape, whole_pass: bool) -> View | None:
    """The first kernel that fits. Only "channels" has activations, and runs half a pass."""
    kinds = "".join(
        "." if n == 1 else "ofrw"[(axis in spec.features) + 2 * (axis in spec.reduced)]
        for axis, n in enumerate(shape)
    )
    for kernel in _PATTERNS if whole_pass and spec.activation is None else ["channels"]:
        if match := re.fullmatch(_PATTERNS[kernel], kinds):
            spans = [match.span(group + 1) for group in range(len(match.groups()))]
            return View(kernel, tuple(math.prod(shape[a:b]) for a, b in spans), match.end(1))
    return None


def lrn_sizes(spec: WindowSpec, shape: Shape) -> Shape:
    """(outer, channels, inner)."""
    return math.prod(shape[: spec.axis]), shape[spec.axis], math.prod(shape[spec.axis + 1 :])
