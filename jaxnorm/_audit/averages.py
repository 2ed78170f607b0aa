"""Finds the running averages of a norm's statistics."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

from jax.extend.core import Var

from jaxnorm._audit import own_layers
from jaxnorm._audit.anatomy import is_sum
from jaxnorm._audit.flow import COPIES, later, number_beside, search
from jaxnorm._audit.norms import Suspect
from jaxnorm._fuse.graph import Step, Value

_DEEPEST = 8


def updates(norm: Suspect) -> Iterator[tuple[Step, float]]:
    """Each `w * stored + (1 - w) * statistic` that is stored again, with its `w`."""
    statistics = _statistics(norm)
    for value in statistics:
        if value.step and value.kind in ("add", "sub"):
            weights: defaultdict[Value, float] = defaultdict(float)
            _spread(value, 1, weights, _DEEPEST)
            stored = [w for term, w in weights.items() if _is_stored(term)]
            new = (w for term, w in weights.items() if term in statistics and term is not value)
            if len(stored) != 1 or not _is_handed_out(value):
                continue
            if any(math.isclose(stored[0] + weight, 1, abs_tol=0.01) for weight in new):
                yield value.step, stored[0]


def _statistics(norm: Suspect) -> Collection[Value]:
    """The sums of its input and of the squares, and what is made of them that is no larger."""
    if norm.step.kind == "norm":
        sums = [value for value in norm.step.results if value is not own_layers.output(norm.step)]
    elif parts := norm.anatomy:
        kinds = (*COPIES, "sub", "mul", "power", "abs", "select")

        def is_term(value: Value) -> bool:
            is_before = value.kind in kinds and value not in parts.to_result
            return value in parts.inputs or (is_before and value.size == parts.inputs[0].size)

        sums = list(filter(is_sum, search(parts.inputs, later, is_term)))
    else:
        return ()
    size = 2 * max((value.size for value in sums), default=0)  # Flax stacks the two
    return search(sums, later, lambda value: value.size <= size)


def _spread(value: Value, weight: float, weights: dict[Value, float], depth: int) -> None:
    """Adds up how much each value counts in a linear combination."""
    weights[value] += weight
    for i, operand in enumerate(value.operands if depth else ()):
        number = number_beside(value, operand)
        if value.kind == "neg" or (value.kind == "sub" and i == 1):
            factor = -1.0
        elif value.kind in (*COPIES, "add", "sub"):
            factor = 1.0
        elif value.kind == "mul" and number:
            factor = number
        elif value.kind == "div" and number and i == 0:
            factor = 1 / number
        else:
            continue
        _spread(operand, weight * factor, weights, depth - 1)


def _is_stored(value: Value) -> bool:
    if value.step and (value.kind == "part" or value.step.name == "dynamic_slice"):
        return _is_stored(value.operands[0])
    is_given = value.step is None and isinstance(value.atom, Var)
    return is_given or value.kind in ("carry", "piece")


def _is_handed_out(average: Value) -> bool:
    """Or dropped, as by a loss. A mix that only goes on to normalize is no running average."""
    nearby = search([average], later, lambda v: v is average or v.kind in (*COPIES, "select"))
    return any(value.is_result or value.kind == "join" or not value.users for value in nearby)
