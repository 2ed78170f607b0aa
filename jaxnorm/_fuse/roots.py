"""Where to look for a norm. These are guesses: a wrong one costs a match, and never a result."""

import itertools
from collections.abc import Callable, Iterator

from jaxnorm._fuse.equations import holds, precision
from jaxnorm._fuse.graph import Step, Value

MOST_STEPS = 64  # in any one search
_DEEPEST_INPUT = 12
_COPIES = ("view", "mark", "fence")


def _search(start: list, following: Callable[..., list]) -> Iterator:
    """Breadth first, for a limited number of steps."""
    queue = list(start)
    for item in itertools.islice(queue, MOST_STEPS):
        yield item
        queue += following(item)


def squared_value(step: Step) -> Value | None:
    """If `step` is the root of a sum of squares that then divides something, what was squared."""
    if step.kind != "power" or step.exponent not in (0.5, -0.5):
        return None

    def earlier(item: tuple[Value, bool]) -> list[tuple[Value, bool]]:
        value, is_summed = item
        if value.number is not None or value.kind in ("opaque", "norm"):
            return []
        is_summed |= value.kind in ("sum", "dot", "running")
        return [(operand, is_summed) for operand in value.operands]

    for value, is_summed in _search([(step.operands[0], False)], earlier):
        if not (is_summed or value.kind == "dot") or value.number is not None:
            continue
        if square := square_of(value):
            return square if _divides(step.results[0], square.size) else None
    return None


def square_of(value: Value) -> Value | None:
    if value.step and value.kind == "power" and value.step.exponent == 2:
        base = value.operands[0]
        return base.operands[0] if base.kind == "abs" else base
    if value.kind in ("mul", "dot") and len({inputs_behind(v)[-1] for v in value.operands}) == 1:
        return value.operands[0]
    return None


def _divides(root: Value, size: int) -> bool:
    """Whether it comes to be a factor or a divisor of an array as large as the squares."""

    def later(value: Value) -> list[Value]:
        users = (user for user in value.users if user.kind not in ("opaque", "norm", "sum"))
        return [result for user in users for result in user.results]

    least = min(size, root.size + 1)
    users = (user for value in _search([root], later) for user in value.users)
    return any(
        user.kind in ("mul", "div", "dot") and user.results[0].size >= least for user in users
    )


def inputs_behind(value: Value) -> list[Value]:
    """`value`, and then what it may be a copy of, or a masked or centred form of."""
    found, sums = [value.original], 0
    while len(found) <= _DEEPEST_INPUT:
        value = found[-1]
        operands = [v for v in value.operands if _is_dense(v) and v.size == value.size]
        if value.kind == "sub" and len(operands) == 2 and _is_summed(operands[1]):
            operands.pop()  # the mean of one example a shard is as large as that example
        sums += value.kind in ("add", "sub")
        is_readable = value.kind in (*_COPIES, "select", "mul", "add", "sub", "neg")
        if not (is_readable or widens(value)) or len(operands) != 1 or sums > 1:
            break
        found.append(operands[0].original)
    return found


def _is_dense(value: Value) -> bool:
    """Not a constant, a mask, or a broadcast of a smaller array."""
    size = value.size
    while value.kind in ("view", "mark", "round"):
        value = value.operands[0]
    return value.number is None and value.size == size and not value.is_mask


def _is_summed(value: Value) -> bool:
    while value.kind in ("view", "mark", "round", "div", "part"):
        value = value.operands[0]
    return value.kind == "sum"


def widens(value: Value) -> bool:
    if value.step is None or value.step.name != "convert_element_type" or value.kind != "round":
        return False
    return holds(precision(value.dtype), precision(value.operands[0].dtype))
