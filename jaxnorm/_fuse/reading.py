"""What the steps of a program compute, as sums in terms of one input `x`.

A step that cannot be read exactly becomes an atom of its own, which is never wrong: it only
matches no formula.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp

from jaxnorm._backends.spec import EpsilonRule
from jaxnorm._fuse.algebra import Atom, Divisor, Pick, Statistics, Sum, Total, is_mask
from jaxnorm._fuse.layouts import Layout, Mismatch, along, broadcast, whole
from jaxnorm._fuse.program import Program, Step, Value, holds, precision

_DEEPEST = 48
_MOST_VALUES = 500


class Cancels(Mismatch):
    """Adding a number and taking it away again is a way to round."""


class Variance(NamedTuple):
    """A sum that is `gain` times a variance or a mean square, plus `offset`."""

    statistics: Statistics
    layout: Layout
    center: bool
    gain: float
    offset: float


class Reading:
    """Call it with a value to get its sum."""

    def __init__(self, program: Program, x: Value) -> None:
        self.program, self.x = program, x
        self.sums = {x: Sum.of(x, whole(x.size))}
        self.obstacles: dict[Value, Mismatch] = {}  # why a step that involves x was not read
        self.saw_centring = False  # whether the root of a centred variance was taken
        self.lengths: set[Total] = set()  # the squares whose sum was taken, not their mean
        self.floors_count = False  # whether a mask's count is kept from 0
        # Constants may differ as much as a few roundings make them.
        self.tolerance = 1e-14 if x.dtype.itemsize == 8 else 1e-6
        self._depth = 0

    def __call__(self, value: Value) -> Sum:
        if value not in self.sums:
            self._depth += 1
            try:
                self.sums[value] = self._read(value)
            except Mismatch as obstacle:
                self.sums[value] = Sum.of(value, whole(value.size))
                operands = _operands(value.step) if value.step else []
                if any(self.involves_x(self.sums.get(v, Sum())) for v in operands):
                    self.obstacles[value] = type(obstacle)(*obstacle.args)  # less its frames
            self._depth -= 1
        return self.sums[value]

    def involves_x(self, sum_: Sum) -> bool:
        return any(self.is_of_x(factor.atom) for factor in sum_.factors())

    def is_of_x(self, atom: Atom) -> bool:
        return isinstance(atom, Divisor) or (atom.of if isinstance(atom, Total) else atom) is self.x

    def _read(self, value: Value) -> Sum:
        step = value.step
        if value.number is not None:
            return Sum.number(value.number)
        if step is None or step.kind in ("opaque", "norm"):
            raise Mismatch(f"it uses {step and step.name}")
        if self._depth > _DEEPEST or len(self.sums) > _MOST_VALUES:
            raise Mismatch("it is too long")
        if step.kind in ("view", "mark"):
            operand = self(step.operands[0])
            return operand.through(step.view()) if step.kind == "view" else operand
        if step.kind == "round" and holds(step.precision, precision(step.operands[0].dtype)):
            return self(step.operands[0])
        is_flag = value.dtype == bool or (value.is_mask and step.kind != "round")
        if is_flag or (step.index < self.x.index and not _is_of_masks(value)):
            raise Mismatch("it compares values")
        operands = [self(operand) for operand in _operands(step)]
        if any(map(self.involves_x, operands)):
            if not holds(step.precision, precision(self.x.dtype)):
                raise Mismatch(f"it rounds to less than the {self.x.dtype} of its input")
        elif not _is_of_masks(value):  # a parameter is computed by its own code
            raise Mismatch("it does not involve x")
        if step.kind not in _RULES:
            raise Mismatch(f"it uses {step.name}")
        return _RULES[step.kind](self, step, value)

    def elementwise(self, step: Step) -> list[Sum]:
        """The operands, broadcast to the result."""
        shape = step.results[0].shape
        views = (broadcast(v.shape, shape, range(len(v.shape))) for v in step.operands)
        return [self(v).through(view) for v, view in zip(step.operands, views, strict=True)]

    def variance(self, sum_: Sum) -> Variance:
        squares = [f for f in sum_.factors() if isinstance(f.atom, Total) and f.atom.power == 2]
        if len(squares) == 1 and isinstance(total := squares[0].atom, Total) and total.of is self.x:
            statistics, layout = Statistics(total, squares[0].layout), squares[0].layout
            varying = sum_ - Sum.number(sum_.constant())
            for center in (False, True):
                gain = varying.ratio(statistics.var(center).through(layout), self.tolerance)
                if gain and gain > 0:
                    return Variance(statistics, layout, center, gain, sum_.constant())
        if any(isinstance(factor.atom, Value) for factor in sum_.factors()):
            raise Mismatch("its epsilon is no constant, or its variance is mixed with other values")
        raise Mismatch("it takes the root of something other than a variance or a mean square")

    def divisor(self, variance: Variance) -> Sum:
        """The root of a variance."""
        statistics, layout, center, gain, epsilon = variance
        self.saw_centring |= center
        count = statistics.count.constant()  # a sum of squares in place of their mean gains this
        if not any(math.isclose(gain, plain, rel_tol=self.tolerance) for plain in (1, count)):
            raise Mismatch("its variance is unbiased, or is scaled in another way")
        if gain > 1.5:
            self.lengths.add(statistics.squares)
        if epsilon < 0:
            raise Mismatch("its epsilon is negative")
        divisor = Divisor(statistics.squares, center, epsilon / gain, "inside")
        return Sum.of(divisor, layout) * math.sqrt(gain)


def _operands(step: Step) -> list[Value]:
    """Looks through an absolute value before a square, and through a floor before a root."""
    if step.kind != "power":
        return step.operands
    first = step.operands[0]
    if first.kind == "abs" and step.exponent == 2:
        return first.operands
    if first.kind == "max" and step.exponent in (0.5, -0.5):
        inner, floor = sorted(first.operands, key=lambda operand: operand.number is not None)
        if floor.number and inner.shape == first.shape:
            return [inner, floor]
    return [first]


def _is_of_masks(value: Value, depth: int = 12) -> bool:
    """Whether only booleans and constants go into it, as into a mask or its count."""
    if value.is_mask or value.number is not None:
        return True
    is_exact = jnp.issubdtype(value.dtype, jnp.floating) or (
        value.dtype.itemsize >= 4 and value.kind in ("view", "mark", "round", "sum", "max")
    )
    if not (depth and is_exact) or value.kind in ("input", "opaque", "norm"):
        return False
    return all(_is_of_masks(operand, depth - 1) for operand in value.operands)


def _bare_root(sum_: Sum) -> tuple[Divisor, Layout, int, float] | None:
    """If it is one root with no epsilon yet: that, its layout, its power and its coefficient."""
    if lone := sum_.lone():
        atom, layout, power, coefficient = lone
        if isinstance(atom, Divisor) and not atom.epsilon and coefficient > 0:
            return atom, layout, power, coefficient
    return None


def _with_epsilon(root: Sum, epsilon: float, rule: EpsilonRule) -> Sum | None:
    """`root + epsilon` or `maximum(root, epsilon)`, if it is a bare root."""
    if not (found := _bare_root(root)) or found[2] != 1 or epsilon <= 0:
        return None
    divisor, layout, _, coefficient = found
    if divisor.center:
        raise Mismatch("its epsilon is outside the root of a centred variance")
    return Sum.of(replace(divisor, epsilon=epsilon / coefficient, rule=rule), layout) * coefficient


def _add(read: Reading, step: Step, value: Value) -> Sum:
    a, b = read.elementwise(step)
    b = b * -1 if step.kind == "sub" else b
    if any(c * b.terms.get(term, 0) < 0 for term, c in a):
        raise Cancels("it adds something and takes it away again, which rounds")
    root, other = (a, b) if a.factors() else (b, a)
    return (not other.factors() and _with_epsilon(root, other.constant(), "outside")) or a + b


def _clip(read: Reading, step: Step, value: Value) -> Sum:
    a, b = read.elementwise(step)
    clipped, bound = (a, b) if a.factors() else (b, a)
    if bound.factors():
        raise Mismatch("it clips a value")
    limit = bound.constant()
    if step.kind == "min":  # of an inverse root
        if limit > 0 and (found := _bare_root(clipped)) and found[2] == -1:
            return (_with_epsilon(clipped.reciprocal(), 1 / limit, "max") or Sum()).reciprocal()
        raise Mismatch("it clips a value")
    if root := _with_epsilon(clipped, limit, "max"):
        return root
    if 0 <= limit <= _least_count(clipped):
        read.floors_count |= limit > 0
        return clipped
    if not any(isinstance(f.atom, Total) and f.atom.power == 2 for f in clipped.factors()):
        raise Mismatch("it clips a value")
    variance = read.variance(clipped)
    if limit == 0 and variance.offset >= 0:  # only rounding could make it negative
        return clipped
    raise Mismatch("it clips its variance")


def _least_count(sum_: Sum) -> float:
    """The smallest value but 0 that a mask's count can have, or -1 if it is no such count."""
    if lone := sum_.lone():
        atom, _, power, coefficient = lone
        if isinstance(atom, Total) and is_mask(atom.of) and not atom.mask and power == 1:
            return coefficient if coefficient > 0 else -1
    return -1


def _power(read: Reading, step: Step, value: Value) -> Sum:
    (operand, *floors), exponent = _operands(step), step.exponent
    if operand.shape != value.shape or exponent not in (1, 2, -1, 0.5, -0.5):
        raise Mismatch("it takes a power that no norm has")
    base = read(operand)
    if abs(exponent) == 0.5:
        variance = read.variance(base)
        base = read.divisor(variance)
        for floor in floors:
            if not (root := _with_epsilon(base, math.sqrt(max(floor.number or 0, 0)), "max")):
                raise Mismatch("it clips its variance")
            base = root
    return base * base if exponent == 2 else base if exponent > 0 else base.reciprocal()


def _sum(read: Reading, step: Step, value: Value) -> Sum:
    shape, (axes, names, groups) = step.operands[0].shape, step.summed_axes()
    total = read(step.operands[0])
    if axes:
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        total = total.summed(along(shape, kept), along(shape, axes))
    return total.summed_across(read.program.sync(names, groups))


def _dot(read: Reading, step: Step, value: Value) -> Sum:
    contracted, batch = step.params["dimension_numbers"]
    rank = len(value.shape)
    shape = (*value.shape, *(step.operands[0].shape[axis] for axis in contracted[0]))
    factors, free = [], iter(range(len(batch[0]), rank))
    for operand, summed, shared in zip(step.operands, contracted, batch, strict=True):
        places = {axis: i for i, axis in enumerate(shared)}
        places |= {axis: rank + i for i, axis in enumerate(summed)}
        axes = [places[a] if a in places else next(free) for a in range(len(operand.shape))]
        factors.append(read(operand).through(broadcast(operand.shape, shape, axes)))
    result = factors[0] * factors[1]
    if len(shape) == rank:
        return result
    return result.summed(along(shape, range(rank)), along(shape, range(rank, len(shape))))


def _select(read: Reading, step: Step, value: Value) -> Sum:
    condition, *cases = step.operands
    if condition.dtype != bool:
        raise Mismatch("it selects by an index")
    if condition.number is not None:
        return read(cases[int(condition.number)])
    if cases[0].number == 0:
        mask, _, kept = read.elementwise(step)
        return mask * kept
    while condition.kind == "view":
        condition = condition.operands[0]
    # `jnp.var` makes sure that 0 / 0 is NaN.
    if cases[0].number is not None and math.isnan(cases[0].number) and condition.kind == "gt":
        count, bound = condition.operands
        factors = {f.atom for f in read(count).factors()}
        is_its_own = factors <= {f.atom for f in read(cases[1]).factors()}
        if bound.number == 0 and _least_count(read(count)) > 0 and is_its_own:
            return read(cases[1])
    raise Mismatch("it selects between values")


def _stack(read: Reading, step: Step, value: Value) -> Sum:
    axis, shape = step.stacked_axis(), value.shape
    if shape[axis] != len(step.operands):
        raise Mismatch("it concatenates")
    if len(step.operands) == 1:
        return read(step.operands[0])
    view = broadcast((*shape[:axis], 1, *shape[axis + 1 :]), shape, range(len(shape)))
    place = broadcast(shape[axis : axis + 1], shape, [axis])
    parts = (read(v).through(view) * Sum.of(Pick(i), place) for i, v in enumerate(step.operands))
    return reduce(Sum.__add__, parts)


def _part(read: Reading, step: Step, value: Value) -> Sum:
    if not (place := step.place_of(value)):
        raise Mismatch("it takes a slice")
    shape, (axis, index) = step.operands[0].shape, place
    rest = along(shape, [other for other in range(len(shape)) if other != axis])
    return read(step.operands[0]).picked(index, along(shape, [axis]), rest)


def _multiply(read: Reading, step: Step, value: Value) -> Sum:
    a, b = read.elementwise(step)
    b = b.reciprocal() if step.kind == "div" else b
    powers = {(f, power > 0) for term, _ in a for f, power in term if isinstance(f.atom, Total)}
    if read.floors_count and any((f, power < 0) in powers for term, _ in b for f, power in term):
        raise Mismatch("it divides a count by itself, which is not 1 for an empty mask")
    return a * b


def _round(read: Reading, step: Step, value: Value) -> Sum:
    if precision(step.operands[0].dtype)[0] and not precision(value.dtype)[0]:
        raise Mismatch("it rounds to whole numbers")
    return read(step.operands[0])


_RULES: dict[str, Callable[[Reading, Step, Value], Sum]] = {
    **{"add": _add, "sub": _add, "mul": _multiply, "div": _multiply, "max": _clip, "min": _clip},
    **{"power": _power, "sum": _sum, "dot": _dot, "select": _select, "round": _round},
    **{"stack": _stack, "part": _part, "neg": lambda read, step, _: read(step.operands[0]) * -1},
}
