"""What a masked norm's own steps do with padding, which its formula does not tell.

In the algebra, `where(mask, x, 0)` is `mask * x`, and `maximum(count, 1)` is `count`. They differ
only for padding that is not finite and for an empty mask. So this follows a NaN through the steps.
"""

from collections.abc import Collection, Sequence
from enum import Flag, auto
from typing import NamedTuple

from jaxnorm._fuse.algebra import Total, is_count
from jaxnorm._fuse.graph import Step, Value
from jaxnorm._fuse.reading import Reading, is_gate, sources


class Where(Flag):
    """The positions of an array that are NaN."""

    NOWHERE = 0
    VALID = auto()
    PADDING = auto()
    EVERYWHERE = VALID | PADDING


class Behaviour(NamedTuple):
    """Of a result or a statistic."""

    leaks: bool = False  # whether NaN in the padding of x reaches the valid positions
    leaks_if_empty: bool = False  # whether it comes through a sum where all is padding
    is_nan_if_empty: bool = False


def spread(
    steps: Sequence[Step], origins: Collection[Value], gated: Where = Where.PADDING
) -> dict[Value, Where]:
    """Where each value is NaN, if the origins' padding is. A `where` hides what is `gated`."""
    found = dict.fromkeys(origins, Where.PADDING)
    for step in steps:
        where = Where.NOWHERE
        for operand in sources(step).values:
            where |= found.get(operand.original, Where.NOWHERE)
        if is_gate(step):
            where &= ~gated
        elif where and _adds_up(step):
            where = Where.EVERYWHERE
        for value in step.results:
            found.setdefault(value.original, where)
    return found


def _adds_up(step: Step) -> bool:
    return step.kind == "sum" or (step.kind == "dot" and any(step.params["dimension_numbers"][0]))


def _divisor(step: Step) -> Value | None:
    if step.kind == "div":
        return step.operands[1]
    is_check = step.kind == "select" and sources(step).joined  # of a count, as in `jnp.var`
    return sources(step).values[0] if is_check or step.exponent == -1 else None


def behaviours(read: Reading, steps: Sequence[Step]) -> dict[Value, Behaviour]:
    """Of every value that these steps of a masked norm make."""
    undefined = []  # for an empty mask
    for step in steps:
        if divisor := _divisor(step):
            atoms = read(divisor).atoms()
            may_be_zero = all(map(is_count, atoms)) and any(isinstance(a, Total) for a in atoms)
            if may_be_zero and not read.has_floor(divisor):
                undefined.append(step.results[0].original)
    leaked = spread(steps, [read.x])
    leaked_if_empty = spread(steps, [read.x], gated=Where.EVERYWHERE)
    if_empty = spread(steps, undefined, gated=Where.EVERYWHERE)
    return {
        value: Behaviour(
            leaks=Where.VALID in leaked[value.original],
            leaks_if_empty=Where.VALID in leaked_if_empty[value.original],
            is_nan_if_empty=bool(if_empty[value.original]),
        )
        for step in steps
        for value in step.results
    }


def is_hidden(steps: Sequence[Step], source: Value, result: Value) -> bool:
    """Whether a `where` keeps the padding of `source` out of the result."""
    return not spread(steps, [source.original])[result.original]
