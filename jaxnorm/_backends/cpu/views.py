"""Matches the axes of a call to the view of `x` that a kernel takes."""

import math
import re
from typing import NamedTuple

from jaxnorm._backends.spec import Axes, Shape, Spec, WindowSpec

# An axis is spanned by the parameters (f), reduced (r), both (w) or neither (o). One of size 1
# is anything (.). Each group of a pattern is merged into one size. The first, "problems", is for
# leading axes on which the parameters' gradients are kept apart, as under vmap. Beside a pattern
# are the groups that a mask may not vary along.
_PATTERNS = {
    "rows": ("([f.]*)([o.]*)([f.]*)(w[w.]*)", (3,)),
    "columns": ("([f.]*)([o.]*)(w[w.]*)(o[o.]*)", (2,)),
    "channels": ("([f.]*?)([o.]*)([r.]*)([f.]*)([w.]*)([r.]*)", (3, 4)),
}
SHORTEST_RUN = 8  # values; fewer do not fill a vector


class View(NamedTuple):
    kernel: str
    sizes: Shape
    problem_axes: int  # how many leading axes make up sizes[0]
    unmasked_axes: Axes  # a mask must have size 1 on these, and the kernel takes it full on others


def _match(kernel: str, kinds: str, shape: Shape) -> View | None:
    pattern, unmasked = _PATTERNS[kernel]
    match = re.fullmatch(pattern, kinds)
    if match is None:
        return None
    spans = [match.span(group + 1) for group in range(len(match.groups()))]
    axes = tuple(axis for group in unmasked for axis in range(*spans[group]))
    return View(kernel, tuple(math.prod(shape[a:b]) for a, b in spans), match.end(1), axes)


def find_view(spec: Spec, shape: Shape, whole_pass: bool) -> View | None:
    """The first kernel that fits. Only "channels" runs half a pass."""
    kinds = "".join(
        "." if n == 1 else "ofrw"[(axis in spec.features) + 2 * (axis in spec.reduced)]
        for axis, n in enumerate(shape)
    )
    for kernel in _PATTERNS if whole_pass else ["channels"]:
        view = _match(kernel, kinds, shape)
        # Narrow groups are better served by vectors that run across them.
        if view and not (kernel == "rows" and view.sizes[2] > 1 and view.sizes[3] < SHORTEST_RUN):
            return view
    return None


def lrn_sizes(spec: WindowSpec, shape: Shape) -> Shape:
    """(outer, channels, inner)."""
    return math.prod(shape[: spec.axis]), shape[spec.axis], math.prod(shape[spec.axis + 1 :])
