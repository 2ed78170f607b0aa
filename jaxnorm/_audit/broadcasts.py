"""Follows a statistic's layout, to see whether it meets the values that it was taken from."""

import itertools
from contextlib import suppress

from jaxnorm._audit.anatomy import Anatomy, is_sum
from jaxnorm._audit.flow import COPIES, path_back
from jaxnorm._fuse import layouts
from jaxnorm._fuse.graph import Step, Value
from jaxnorm._fuse.layouts import Layout, Mismatch


def misplaced(parts: Anatomy) -> Step | None:
    """The step that applies a mean or a root along the wrong axes."""
    for difference, to_mean in parts.means():
        to_minuend = _way(to_mean[0], difference.operands[0])
        if to_minuend and _differ([*to_minuend, difference], [*to_mean, difference]):
            return difference.step
    if parts.to_result and (to_squares := _way(parts.to_numerator[0], parts.squares)):
        result = parts.to_result[-1]
        statistic = [*to_squares[:-1], *parts.to_root, *parts.to_result[1:]]
        if _differ([*parts.to_numerator, result], statistic):
            return result.step
    return None


def _way(source: Value, value: Value) -> list[Value]:
    def may_pass(other: Value) -> bool:
        is_elementwise = other.kind in (*COPIES, "abs", "add", "sub", "mul", "neg", "select")
        return other is value or (is_elementwise and other.size == source.size)

    return path_back(value, lambda other: other.original is source.original, may_pass)


def _differ(to_values: list[Value], to_statistic: list[Value]) -> bool:
    """Both ways lead from one input to the step where its values meet its statistic."""
    with suppress(Mismatch):
        values, statistic = _layout(to_values), _layout(to_statistic)
        own = layouts.compose(statistic, layouts.inverse(statistic, to_values[0].size))
        return layouts.compose(own, values) != statistic
    return False


def _layout(path: list[Value]) -> Layout:
    """Of the first value in the last. A sum stands where the first of its terms did."""
    layout = layouts.whole(path[0].size)
    for operand, value in itertools.pairwise(path):
        step, shape = value.step, operand.shape
        if step is None or step.kind in ("stack", "part", "join"):
            raise Mismatch("its layout is not followed")
        if step.kind == "view":
            view = step.view()
        elif step.kind == "dot":
            batch = step.params["dimension_numbers"][1]
            if not is_sum(value) or batch[0] != batch[1] or len(batch[0]) != len(value.shape):
                raise Mismatch("its layout is not followed")
            view = layouts.along(shape, batch[0])
        elif step.kind == "sum":
            summed = step.summed_axes()[0]
            view = layouts.along(shape, [axis for axis in range(len(shape)) if axis not in summed])
        else:
            view = layouts.broadcast(shape, value.shape, range(len(shape)))
        layout = layouts.compose(layout, view)
    return layout
