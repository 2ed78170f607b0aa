"""The parts of a norm as it was written, whether or not the matcher can prove it one.

Nothing that runs depends on this reading, so it needs no proof. Where it is in doubt it says that a
part is unknown, and no finding comes of that part.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnorm._audit.flow import COPIES, earlier, later, number_beside, path_back, search, way_to
from jaxnorm._fuse import roots
from jaxnorm._fuse.graph import Step, Value
from jaxnorm._fuse.reading import is_gate, sources

_SCALING = (*COPIES, "mul", "div")
_ELEMENTWISE = (*_SCALING, "add", "sub", "neg", "select")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_LARGEST_GUARD = 0.01  # a larger floor or threshold is there to clip, not to keep a divisor from 0


class Epsilon(NamedTuple):
    """What keeps a divisor from 0."""

    value: float
    step: Step
    is_inside: bool = True  # the root
    gain: float | None = 1  # the multiple of the mean square, or of its root, that it is added to


@dataclass(frozen=True, eq=False)
class Anatomy:
    """Each path lists values in the order in which they are made."""

    to_root: list[Value]  # from the squares
    to_result: list[Value]  # from the root to the normalized array; empty if it is not applied
    to_numerator: list[Value]  # from one of the `inputs` to what the root divides
    inputs: list[Value]  # what is squared, and then what that is a copy or a centred form of

    @property
    def squares(self) -> Value:
        return self.to_root[0]

    @property
    def root(self) -> Value:
        return self.to_root[-1]

    @cached_property
    def sums(self) -> list[Step]:
        return [value.step for value in self.to_root if value.step and is_sum(value)]

    @property
    def count(self) -> int:
        """Of the values behind each statistic, on one device."""
        return math.prod(step.operands[0].size // step.results[0].size for step in self.sums)

    @property
    def is_synced(self) -> bool:
        return any(step.kind == "sum" and step.summed_axes()[1] for step in self.sums)

    @cached_property
    def difference(self) -> Value | None:
        """`E[x²] - mean²`, if that is how it takes the variance."""
        for value in self.to_root[1:]:
            if value.kind == "sub":
                square = path_back(value.operands[1], roots.square_of, _is_scaled)
                if square and self.mean_path(square[0].operands[0]):
                    return value
        return None

    def mean_path(self, value: Value) -> list[Value]:
        """The way from one of the inputs to `value`, if that is their mean."""
        total = path_back(value, is_sum, _is_scaled)
        while total and total[0].operands[0].size < self.inputs[0].size:  # it sums in stages
            before = path_back(total[0].operands[0], is_sum, _is_scaled)
            total = before and before + total
        if not total:
            return []
        summed = path_back(total[0].operands[0], lambda v: v.original in self.inputs, _is_scaled)
        return summed and summed + total

    def means(self) -> Iterator[tuple[Value, list[Value]]]:
        """Each difference of the input and its mean, with the way to that mean."""
        for value in dict.fromkeys([*self.inputs, *self.to_numerator]):
            if value.kind == "sub" and (path := self.mean_path(value.operands[1])):
                yield value, path

    @property
    def x(self) -> Value:
        """The input, before it is centred."""
        sources = [*self.to_numerator[:1], *(path[0] for _, path in self.means())]
        return min(sources or self.inputs[:1], key=lambda value: value.index)

    @property
    def is_centred(self) -> bool:
        return self.difference is not None or any(v in self.inputs for v, _ in self.means())

    @cached_property
    def epsilons(self) -> list[Epsilon] | None:
        """`None` if its divisor is kept from 0 in some other way, or might be."""
        if not self.to_result or self._is_input_guarded():
            return None
        found: list[Epsilon] = []
        path = [*self.to_root, *self.to_result[1:-1]]
        # Each value is `gain` times a power of the mean square.
        gain, is_inverse = self.squares.operands[0].size / self.squares.size, False
        for operand, value in itertools.pairwise(path):
            step, number = value.step, number_beside(value, operand)
            assert step is not None
            is_inside = value.index < self.root.index
            if step.kind in ("add", "sub", "max", "min") and value is not self.difference:
                if number is None or (step.kind == "min") != is_inverse:
                    return None
                if step.kind == "sub":
                    number = -number
                elif step.kind == "min":
                    number = gain / number if number else math.inf
                if step.kind in ("max", "min") and not number <= _LARGEST_GUARD:
                    return None
                found.append(Epsilon(number, step, is_inside, None if math.isnan(gain) else gain))
            elif step.kind == "select" and not _is_no_guard(step):
                if is_inside:
                    return None
            elif step.kind == "round" and not is_inverse:
                found = [_rounded(epsilon, step) for epsilon in found]
            is_inverse ^= inverts(value, operand)
            gain = _next_gain(gain, value, operand)
        return found

    def _is_input_guarded(self) -> bool:
        """As in `x / norm(x + 1e-8)` and `x / norm(where(is_zero, 1, x))`."""
        for value in self.inputs[: self.inputs.index(self.to_numerator[0].original)]:
            if value.step and value.kind == "select" and not is_gate(value.step):
                return True
            if value.kind in ("add", "sub") and any(v.number for v in value.operands):
                return True
        return False

    @cached_property
    def thresholds(self) -> list[float | None]:
        """What the program compares its divisor with, as in `where(norm > 0, x / norm, 0)`."""
        statistics = [v for v in self.to_root if v.index >= self.sums[0].index]
        statistics += self.to_result[:-1]
        nearby = [*search(statistics, later, lambda v: v.kind in COPIES or v in statistics)]
        # It may compute the same length again, only to choose between the result and another.
        for value in search(self.to_result[-1:], later, lambda v: v.kind in _SCALING):
            if value.kind == "select":
                nearby += search(value.operands[:1], earlier, lambda v: v.kind in COPIES)
        size = self.inputs[0].size
        checks = (v.step for v in nearby if v.step and v.step.name in _COMPARISONS)
        found: list[float | None] = []
        for check in checks:
            a, b = check.operands
            if a is b:  # it looks for NaN afterwards
                found.append(0.0)
            elif max(a.size, b.size) < size or a in statistics or b in statistics:
                found.append(b.number if a.number is None else a.number)
        return found

    @property
    def may_clip(self) -> bool:
        return any(limit is None or limit > _LARGEST_GUARD for limit in self.thresholds)


def is_sum(value: Value) -> bool:
    if value.step and value.kind == "dot":
        return bool(value.step.params["dimension_numbers"][0][0])
    return value.kind == "sum"


def _is_scaled(value: Value) -> bool:
    return value.kind in (*_SCALING, "select", "stack", "part")


def _is_no_guard(select: Step) -> bool:
    """Whether it only masks, or its condition is a constant or a check of a count."""
    return is_gate(select) or len(sources(select).values) < 3


def _rounded(epsilon: Epsilon, step: Step) -> Epsilon:
    dtype = step.results[0].dtype
    if abs(epsilon.value) < 1 and jnp.issubdtype(dtype, jnp.floating):
        is_lost = epsilon.value and not np.asarray(epsilon.value).astype(dtype)
        return epsilon._replace(value=0.0, step=step) if is_lost else epsilon
    return epsilon


def inverts(value: Value, operand: Value) -> bool:
    if value.step and value.kind == "power":
        return (value.step.exponent or 0) < 0
    return value.kind == "div" and value.operands[1] is operand


def _next_gain(gain: float, value: Value, operand: Value) -> float:
    """NaN once it is unknown."""
    number = number_beside(value, operand) or math.nan
    if is_sum(value):
        is_across_devices = value.step and value.kind == "sum" and value.step.summed_axes()[1]
        return math.nan if is_across_devices else gain * operand.size / value.size
    if value.step and value.kind == "power":
        return gain ** (value.step.exponent or math.nan) if gain > 0 else math.nan
    if value.kind == "div":
        return number / gain if inverts(value, operand) else gain / number
    return gain * number if value.kind == "mul" else gain


def dissect(root: Step) -> Anatomy | None:
    """`None` unless it is the root of a plain sum of squares."""
    if (squared := roots.squared_value(root)) is None:
        return None
    inputs = roots.inputs_behind(squared)
    to_root = path_back(
        root.results[0],
        lambda value: roots.square_of(value) is squared,
        lambda value: value.kind not in ("opaque", "norm", "running", "carry", "piece"),
    )
    if not any(map(is_sum, to_root)):
        return None
    return Anatomy(to_root, *_application(root.results[0], inputs), inputs)


def _application(root: Value, inputs: list[Value]) -> tuple[list[Value], list[Value]]:
    """The ways from the root and from an input to where one divides the other."""
    size = inputs[0].size
    found = search([root], later, lambda v: v.kind in (*_ELEMENTWISE, "max", "min", "power"))
    for value, operand in found.items():
        if value.kind not in ("mul", "div", "dot") or value.size != size:
            continue
        path = way_to(value, found)[::-1]
        pairs = itertools.pairwise([root.operands[0], *path])
        if sum(inverts(made, before) for before, made in pairs) % 2 == 0:
            continue
        for other in (other for other in value.operands if other is not operand):
            numerator = path_back(
                other,
                lambda value: value.original in inputs,
                lambda value: value.kind in _ELEMENTWISE and value.size == size,
            )
            if numerator and root not in numerator:
                return path, numerator
    return [], []
