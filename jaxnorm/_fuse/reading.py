"""What the steps of a program compute, as sums in terms of one input `x`.

A step that cannot be read exactly becomes an atom of its own, which is never wrong: it only
matches no formula. A value's sum never changes once it is read.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxnorm._backends.spec import EpsilonRule
from jaxnorm._fuse import algebra
from jaxnorm._fuse.algebra import Atom, Divisor, Pick, Statistics, Sum, Symbol, Sync, Total
from jaxnorm._fuse.equations import holds, precision
from jaxnorm._fuse.graph import Graph, Step, Value
from jaxnorm._fuse.layouts import Layout, Mismatch, along, broadcast, whole

_DEEPEST = 48
_CLIPS = "it clips a value"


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
    """Call it with a value to get its sum. `anchor` is the step that a norm is looked for at."""

    def __init__(self, graph: Graph, x: Value, anchor: Step) -> None:
        self.graph, self.x, self.anchor = graph, x, anchor
        self.sums = {x: Sum.of(x, whole(x.size))}
        self.atoms = {x}  # the values that stand for themselves
        self.obstacles: dict[Value, Mismatch] = {}  # why a step that involves x was not read
        # Constants may differ as much as a few roundings make them.
        self.tolerance = 1e-14 if x.dtype.itemsize == 8 else 1e-6
        self._statistics: dict[tuple[Total, Layout], Statistics] = {}
        self._depth = 0

    def __call__(self, value: Value) -> Sum:
        value = value.original
        if value not in self.sums:
            self._depth += 1
            try:
                self.sums[value] = self._read(value)
            except Mismatch as obstacle:
                self.sums[value] = Sum.of(value, whole(value.size))
                self.atoms.add(value)
                operands = sources(value.step).values if value.step else []
                if any(self.involves_x(self.sums.get(v.original, Sum())) for v in operands):
                    self.obstacles[value] = type(obstacle)(*obstacle.args)  # less its frames
            self._depth -= 1
        return self.sums[value]

    def involves_x(self, sum_: Sum) -> bool:
        return any(map(self.is_of_x, sum_.atoms()))

    def is_of_x(self, atom: Atom) -> bool:
        return isinstance(atom, Divisor) or (atom.of if isinstance(atom, Total) else atom) is self.x

    def request_of(self, step: Step) -> str | None:
        """What the step asks of the compiler that one call in the anchor's place would lose."""
        if step.kind == "fence":
            return step.name
        if step.equation.ctx != self.anchor.equation.ctx:
            return "metadata or a mesh of its own"
        return step.special_option

    def steps_behind(self, value: Value) -> tuple[Step, ...]:
        """Those that compute a value that has been read from atoms and constants, in order."""
        found: set[Step] = set()
        between: set[Step] = set()
        pending = [value]
        while pending:
            step = (value := pending.pop()).step
            if step is None or step in found:
                continue
            if value.number is None and value.original not in self.atoms:
                values, joined = sources(step)
                found.add(step)
                between.update(joined)
                pending += values
        return tuple(sorted(found | between, key=lambda step: step.index))

    def has_floor(self, value: Value) -> bool:
        """Whether a count behind this value is kept from 0, which its sum does not show."""
        for step in self.steps_behind(value):
            raises = step.kind in ("max", "add") and any((v.number or 0) > 0 for v in step.operands)
            if raises and _least_count(self.sums.get(step.results[0].original, Sum())):
                return True
        return False

    def _read(self, value: Value) -> Sum:
        step = value.step
        if value.number is not None:
            return Sum.number(value.number)
        if step is None or step.kind in ("opaque", "norm"):
            raise Mismatch(f"it uses {step and step.name}")
        if self._depth > _DEEPEST:
            raise Mismatch("it is too long")
        is_copy = step.kind in ("view", "mark") or _is_lossless_rounding(step)
        is_parameter = step.index < self.x.index and not _is_of_masks(value)
        is_own_mask = value.dtype == bool or (value.is_mask and step.kind != "round")
        if not is_copy and (is_parameter or is_own_mask):
            raise Mismatch("it compares values")
        values, joined = sources(step)
        operands = [self(operand) for operand in values]
        for taken in (step, *joined):
            if request := self.request_of(taken):
                raise Mismatch(f"it asks for {request} at a step that one call would not have")
        if any(map(self.involves_x, operands)):
            if not holds(step.precision, precision(self.x.dtype)):
                raise Mismatch(f"it rounds to less than the {self.x.dtype} of its input")
        elif step.is_constraint or not (is_copy or _is_of_masks(value)):
            raise Mismatch("it is a parameter, which its own code computes")
        if step.kind not in _RULES:
            raise Mismatch(f"it uses {step.name}")
        return _RULES[step.kind](self, step, value)

    def elementwise(self, step: Step) -> list[Sum]:
        """The operands, broadcast to the result."""
        shape = step.results[0].shape
        views = (broadcast(v.shape, shape, range(len(v.shape))) for v in step.operands)
        return [self(v).through(view) for v, view in zip(step.operands, views, strict=True)]

    def statistics(self, squares: Total, layout: Layout) -> Statistics:
        if (squares, layout) not in self._statistics:
            self._statistics[squares, layout] = Statistics(squares, layout)
        return self._statistics[squares, layout]

    def variance(self, sum_: Sum) -> Variance:
        totals = ((atom, layout) for atom, layout in sum_.factors() if isinstance(atom, Total))
        for squares, layout in [(total, layout) for total, layout in totals if total.power == 2]:
            statistics = self.statistics(squares, layout)
            varying = sum_ - Sum.number(sum_.constant())
            for center in (False, True):
                gain = varying.ratio(statistics.var(center).through(layout), self.tolerance)
                if gain and gain > 0:
                    return Variance(statistics, layout, center, gain, sum_.constant())
        if any(isinstance(atom, Value) for atom in sum_.atoms()):
            raise Mismatch("its epsilon is no constant, or its variance is mixed with other values")
        raise Mismatch("it takes the root of something other than a variance or a mean square")


def _is_lossless_rounding(step: Step) -> bool:
    return step.kind == "round" and holds(step.precision, precision(step.operands[0].dtype))


def is_gate(step: Step) -> bool:
    """Whether it is `where(mask, value, 0)`."""
    if step.kind != "select" or step.operands[0].number is not None:
        return False
    return step.operands[0].dtype == bool and step.operands[1].number == 0


class Sources(NamedTuple):
    """What a step is read from."""

    values: list[Value]
    joined: Sequence[Step] = ()  # the steps between those and itself


def sources(step: Step) -> Sources:
    """Its operands, unless it is read together with the steps before it."""
    if step.kind == "select":
        return _sources_of_select(step)
    if step.kind != "power":
        return Sources(step.operands)
    base = step.operands[0]
    if base.step and base.kind == "abs" and step.exponent == 2:
        return Sources(base.operands, [base.step])
    if base.step and base.kind == "max" and step.exponent in (0.5, -0.5):
        inner, floor = sorted(base.operands, key=lambda operand: operand.number is not None)
        if floor.number and inner.shape == base.shape:
            return Sources([inner, floor], [base.step])
    return Sources([base])


def _sources_of_select(step: Step) -> Sources:
    """A constant condition has one source. `where(count > 0, value, nan)` has the first two."""
    condition, *cases = step.operands
    if condition.number is not None:
        return Sources([cases[int(condition.number)]])
    joined = []
    while condition.step and condition.kind == "view":
        joined.append(condition.step)
        condition = condition.operands[0]
    check = condition.step if condition.kind == "gt" else None
    if check and check.operands[1].number == 0 and math.isnan(cases[0].number or 0):
        return Sources([check.operands[0], cases[1]], [*joined, check])
    return Sources(step.operands)


def _is_of_masks(value: Value, depth: int = 12) -> bool:
    """Whether only masks, sizes and constants go into it, and no integer could wrap or round."""
    if value.is_mask or value.number is not None or value.kind == "size":
        return True
    if not depth or value.kind in ("input", "opaque", "norm"):
        return False
    is_counting = value.dtype.itemsize >= 4 and value.kind in (
        "view",
        "mark",
        "round",
        "sum",
        "max",
    )
    is_exact = is_counting or jnp.issubdtype(value.dtype, jnp.floating)
    return is_exact and all(_is_of_masks(operand, depth - 1) for operand in value.operands)


def _least_count(sum_: Sum) -> float:
    """The smallest value but 0 that a count can have, or 0 if this is no count."""
    if len(sum_.terms) != 1:
        return 0
    ((term, coefficient),) = sum_
    is_count = term and all(algebra.is_count(f.atom) and power > 0 for f, power in term)
    return max(coefficient, 0) if is_count else 0


def _constant_apart(read: Reading, step: Step) -> tuple[Sum, float | None]:
    """Of two operands: the one that varies, and the other if that is a constant."""
    a, b = read.elementwise(step)
    varying, other = (a, b) if a.factors() else (b, a)
    return varying, None if other.factors() else other.constant()


def _with_epsilon(root: Sum, epsilon: float, rule: EpsilonRule) -> Sum | None:
    """`root + epsilon` or `maximum(root, epsilon)`, if it is one root that has no epsilon yet."""
    if (lone := root.lone()) is None:
        return None
    divisor, layout, power, coefficient = lone
    is_bare_root = isinstance(divisor, Divisor) and power == 1 and not divisor.epsilon
    if not is_bare_root or coefficient <= 0 or epsilon <= 0:
        return None
    assert isinstance(divisor, Divisor)
    return Sum.of(replace(divisor, epsilon=epsilon / coefficient, rule=rule), layout) * coefficient


def _add(read: Reading, step: Step, value: Value) -> Sum:
    a, b = read.elementwise(step)
    b = b * -1 if step.kind == "sub" else b
    if any(c * b.terms.get(term, 0) < 0 for term, c in a):
        raise Cancels("it adds something and takes it away again, which rounds")
    varying, other = (a, b) if a.factors() else (b, a)
    if other.factors():
        return a + b
    if divisor := _with_epsilon(varying, other.constant(), "outside"):
        return divisor
    if 0 < other.constant() <= _least_count(varying) * float(jnp.finfo(value.dtype).eps):
        return varying  # this only keeps a count from 0
    return a + b


def _maximum(read: Reading, step: Step, value: Value) -> Sum:
    clipped, limit = _constant_apart(read, step)
    if limit is None:
        raise Mismatch(_CLIPS)
    if divisor := _with_epsilon(clipped, limit, "max"):
        return divisor
    if _least_count(clipped) and limit <= _least_count(clipped):
        return clipped
    if not any(isinstance(atom, Total) and atom.power == 2 for atom in clipped.atoms()):
        raise Mismatch(_CLIPS)
    if limit != 0 or read.variance(clipped).offset < 0:
        raise Mismatch("it clips its variance")
    return clipped  # only rounding could make it negative


def _minimum(read: Reading, step: Step, value: Value) -> Sum:
    """A ceiling on an inverse root is a floor on the root."""
    clipped, limit = _constant_apart(read, step)
    if limit and (root := _with_epsilon(clipped.reciprocal(), 1 / limit, "max")):
        return root.reciprocal()
    raise Mismatch(_CLIPS)


def _root(read: Reading, square: Sum) -> Sum:
    statistics, layout, center, gain, epsilon = read.variance(square)
    if epsilon < 0:
        raise Mismatch("its epsilon is negative")
    is_length = gain > 1.5 and math.isclose(gain, statistics.count.constant(), rel_tol=1e-6)
    divisor = Divisor(statistics.squares, center, epsilon / gain, "inside", is_length)
    return Sum.of(divisor, layout) * math.sqrt(gain)


def _power(read: Reading, step: Step, value: Value) -> Sum:
    (operand, *floors), exponent = sources(step).values, step.exponent
    if operand.shape != value.shape or exponent not in (1, 2, -1, 0.5, -0.5):
        raise Mismatch("it takes a power that no norm has")
    base = read(operand)
    if exponent == 2:
        return base * base
    if exponent in (0.5, -0.5):
        base = _root(read, base)
    for floor in floors:
        if not (floored := _with_epsilon(base, math.sqrt(max(floor.number or 0, 0)), "max")):
            raise Mismatch("it clips its variance")
        base = floored
    return base if exponent > 0 else base.reciprocal()


def _sync(names: Sequence[Hashable], groups: Any) -> Sync:
    if groups is None:
        return Sync(frozenset(names), None, math.prod(map(lax.axis_size, names)))
    if len(set(map(len, groups))) > 1:
        raise Mismatch("its groups of shards differ in size")
    return Sync(frozenset(names), tuple(map(tuple, groups)), len(groups[0]))


def _sum(read: Reading, step: Step, value: Value) -> Sum:
    shape, (axes, names, groups) = step.operands[0].shape, step.summed_axes()
    total = read(step.operands[0])
    if axes:
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        total = total.summed(along(shape, kept), along(shape, axes))
    return total.summed_across(_sync(names, groups))


def _product(read: Reading, step: Step, a: Sum, b: Sum) -> Sum:
    """Nothing may vanish from it that could have made it NaN."""
    if not a.terms or not b.terms:
        raise Mismatch("it multiplies by zero")
    signs = {(factor, power > 0) for term, _ in a for factor, power in term}
    cancelled = {f.atom for term, _ in b for f, power in term if (f, power < 0) in signs}
    cancelled = {atom for atom in cancelled if not isinstance(atom, Symbol)}
    if not all(map(algebra.is_count, cancelled)):
        raise Mismatch("it divides something by itself, which is not 1 where that is 0")
    if cancelled and any(map(read.has_floor, step.operands)):
        raise Mismatch("it divides a count by its floor, which is not 1 for an empty mask")
    return a * b


def _multiply(read: Reading, step: Step, value: Value) -> Sum:
    a, b = read.elementwise(step)
    return _product(read, step, a, b.reciprocal() if step.kind == "div" else b)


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
    result = _product(read, step, *factors)
    if len(shape) == rank:
        return result
    return result.summed(along(shape, range(rank)), along(shape, range(rank, len(shape))))


def _select(read: Reading, step: Step, value: Value) -> Sum:
    if is_gate(step):  # `padding.py` tells this from a product
        mask, _, kept = read.elementwise(step)
        return mask * kept
    values, joined = sources(step)
    if len(values) == 1:
        return read(values[0])
    if joined:  # `jnp.var` makes sure that 0 / 0 is NaN
        count, kept = map(read, values)
        if _least_count(count) and count.atoms() <= kept.atoms():
            return kept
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


def _round(read: Reading, step: Step, value: Value) -> Sum:
    source = step.operands[0]
    if precision(source.dtype)[0] and not precision(value.dtype)[0] and not source.is_mask:
        raise Mismatch("it rounds to whole numbers")
    return read(source)


def _view(read: Reading, step: Step, value: Value) -> Sum:
    return read(step.operands[0]).through(step.view())


def _size(read: Reading, step: Step, value: Value) -> Sum:
    return Sum.size(read.graph.symbols.stand_in(step.params["dim"]), like=1)


_RULES: dict[str, Callable[[Reading, Step, Value], Sum]] = {
    "add": _add,
    "sub": _add,
    "neg": lambda read, step, value: read(step.operands[0]) * -1,
    "mul": _multiply,
    "div": _multiply,
    "dot": _dot,
    "max": _maximum,
    "min": _minimum,
    "power": _power,
    "sum": _sum,
    "select": _select,
    "round": _round,
    "stack": _stack,
    "part": _part,
    "view": _view,
    "mark": lambda read, step, value: read(step.operands[0]),
    "size": _size,
}
