"""Sums of products, in which any two ways to write a norm come out the same.

A sum stands for a whole array. Each factor is an atom with its layout in that array, so a statistic
or a parameter on the wrong axis is another factor, even if the array is square.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxnorm._backends.spec import EpsilonRule
from jaxnorm._fuse import sizes
from jaxnorm._fuse.graph import Value
from jaxnorm._fuse.layouts import Layout, Mismatch, compose, inverse, merged, span, whole

_MOST_TERMS = 32
NO_NORM = "its formula is not a norm's"


class Sync(NamedTuple):
    """The shards that a sum spans."""

    names: frozenset[Hashable] = frozenset()
    groups: tuple[tuple[int, ...], ...] | None = None
    shards: int = 1


class Factor(NamedTuple):
    atom: "Atom"
    layout: Layout

    @property
    def size(self) -> int:
        return math.prod(n for n, _ in self.layout)

    def through(self, view: Layout) -> "Factor":
        return Factor(self.atom, compose(self.layout, view))


@dataclass(frozen=True)
class Total:
    """The sum of a power of an array, over the digits that its factor's layout leaves out."""

    of: Value  # the norm's input, or a mask to count
    power: int = 1
    mask: Factor | None = None  # laid out in `of`
    sync: Sync = Sync()  # noqa: RUF009


@dataclass(frozen=True)
class Divisor:
    """The deviation or the root mean square that belongs to these `squares`, with an epsilon."""

    squares: Total
    center: bool
    epsilon: float
    rule: EpsilonRule
    is_length: bool = False  # whether the code took the root of the sum, not of the mean


@dataclass(frozen=True)
class Pick:
    """1 at this index of a stack, and 0 at the others."""

    index: int


@dataclass(frozen=True)
class Symbol:
    """A symbolic size."""

    stand_in: int


Atom = Value | Total | Divisor | Pick | Symbol
Product = frozenset[tuple[Factor, int]]  # factors, each with its power


def is_mask(atom: Atom) -> bool:
    return isinstance(atom, Value) and atom.is_mask


def is_count(atom: Atom) -> bool:
    """Whether it is a number of values: a symbolic size, or the sum of a mask."""
    if isinstance(atom, Total):
        return is_mask(atom.of) and atom.mask is None
    return isinstance(atom, Symbol)


def product(factors: Iterable[tuple[Factor, int]]) -> Product:
    powers: defaultdict[Factor, int] = defaultdict(int)
    for factor, power in factors:
        powers[factor] += power
    return frozenset((f, 1 if is_mask(f.atom) else power) for f, power in powers.items() if power)


class Sum:
    """Products, each with its coefficient."""

    def __init__(self, terms: Iterable[tuple[Product, float]] = ()) -> None:
        totals: defaultdict[Product, float] = defaultdict(float)
        for term, coefficient in terms:
            totals[term] += coefficient
        self.terms = {term: total for term, total in totals.items() if total}
        if len(self.terms) > _MOST_TERMS or not all(map(math.isfinite, self.terms.values())):
            raise Mismatch(NO_NORM)

    @staticmethod
    def number(value: float) -> "Sum":
        return Sum([(frozenset(), value)])

    @staticmethod
    def size(size: int, like: int) -> "Sum":
        """An array of `like` elements, all of which are this size."""
        known, stand_ins = sizes.split(size)
        factors = (Factor(Symbol(n), merged([(like, 0)])) for n in stand_ins)
        return Sum([(product((factor, 1) for factor in factors), known)])

    @staticmethod
    def of(atom: Atom, layout: Layout, power: int = 1) -> "Sum":
        return Sum([(frozenset([(Factor(atom, layout), power)]), 1.0)])

    def __iter__(self) -> Iterator[tuple[Product, float]]:
        return iter(self.terms.items())

    def __add__(self, other: "Sum") -> "Sum":
        return Sum([*self, *other])

    def __sub__(self, other: "Sum") -> "Sum":
        return self + other * -1

    def __mul__(self, other: "Sum | float") -> "Sum":
        other = other if isinstance(other, Sum) else Sum.number(other)
        return Sum((product([*a, *b]), c * d) for a, c in self for b, d in other)

    def reciprocal(self) -> "Sum":
        if len(self.terms) != 1 or any(is_mask(factor.atom) for factor in self.factors()):
            raise Mismatch("it divides by something other than a count or the root of a variance")
        return Sum((product((f, -power) for f, power in term), 1 / c) for term, c in self)

    def factors(self) -> set[Factor]:
        return {factor for term in self.terms for factor, _ in term}

    def atoms(self) -> set[Atom]:
        return {factor.atom for factor in self.factors()}

    def lone(self) -> tuple[Atom, Layout, int, float] | None:
        """If it is one power of one factor: its atom, layout, power and coefficient."""
        if len(self.terms) != 1 or len(self.factors()) != 1:
            return None
        ((term, coefficient),) = self
        ((factor, power),) = term
        return factor.atom, factor.layout, power, coefficient

    def constant(self) -> float:
        return self.terms.get(frozenset(), 0.0)

    def where(self, condition: Callable[[set[Atom]], bool]) -> "Sum":
        """The terms whose atoms meet the condition."""
        return Sum((term, c) for term, c in self if condition({f.atom for f, _ in term}))

    def through(self, view: Layout) -> "Sum":
        if len(view) == 1 and view[0][1] == 1 and all(f.size == view[0][0] for f in self.factors()):
            return self  # most views change nothing
        return Sum((product((f.through(view), power) for f, power in term), c) for term, c in self)

    def ratio(self, other: "Sum", tolerance: float) -> float | None:
        """The number that `other` must be multiplied by to give this sum, if there is one."""
        if self.terms.keys() != other.terms.keys():
            return None
        ratios = sorted(c / other.terms[term] for term, c in self)
        return ratios[0] if math.isclose(ratios[0], ratios[-1], rel_tol=tolerance) else None

    def summed(self, kept: Layout, reduced: Layout) -> "Sum":
        """Over the `reduced` view, for each element of the `kept` one."""
        return Sum(part for term, c in self for part in _summed(term, c, kept, reduced))

    def summed_across(self, sync: Sync) -> "Sum":
        return Sum(_summed_across(term, c, sync) for term, c in self) if sync.names else self

    def picked(self, index: int, stacked: Layout, rest: Layout) -> "Sum":
        """One slice of a stack. `stacked` is the view of its axis."""
        terms = []
        for term, c in self:
            picks = {f for f, _ in term if span(compose(f.layout, stacked)) > 1}
            for f in picks:
                is_pick = isinstance(f.atom, Pick) and span(f.layout) == span(stacked)
                if not is_pick or compose(f.layout, stacked) != whole(span(stacked)):
                    raise Mismatch("it takes a slice")
            if all(f.atom == Pick(index) for f in picks):
                terms.append((product((f, power) for f, power in term if f not in picks), c))
        return Sum(terms).through(rest)


def _summed(term: Product, c: float, kept: Layout, reduced: Layout) -> Sum:
    inside = {
        f: power
        for f, power in term
        if isinstance(f.atom, Value) or span(compose(f.layout, reduced)) > 1
    }
    outside = [(f.through(kept), power) for f, power in term if f not in inside]
    repeats = math.prod(size for size, _ in reduced)
    if inside:
        total = _as_total(inside)
        outside.append((total.through(kept), 1))
        repeats //= span(compose(total.layout, reduced))
    return Sum([(product(outside), c)]) * Sum.size(repeats, math.prod(size for size, _ in kept))


def _as_total(factors: dict[Factor, int]) -> Factor:
    """A product that can be summed: a total, a mask, or a power of the input, perhaps masked."""
    (first, power), *others = sorted(factors.items(), key=lambda item: is_mask(item[0].atom))
    if isinstance(first.atom, Total) and power == 1 and not others:
        return first
    if isinstance(first.atom, Value) and not others:
        return Factor(Total(first.atom, power), first.layout)
    if isinstance(first.atom, Value) and len(others) == 1 and is_mask(others[0][0].atom):
        mask = others[0][0]
        own = mask.through(inverse(first.layout, first.atom.size))
        if own.through(first.layout) == mask:
            return Factor(Total(first.atom, power, own), first.layout)
    raise Mismatch(
        "it sums something other than its input under one mask. If it has a mask of 0 and 1, "
        "cast that to bool"
    )


def _summed_across(term: Product, c: float, sync: Sync) -> tuple[Product, float]:
    def is_shared(atom: Atom) -> bool:
        if not isinstance(atom, Total):
            return isinstance(atom, Pick | Symbol)
        has_groups = atom.sync.groups or sync.groups
        return atom.sync == sync if has_groups else atom.sync.names >= sync.names

    inside = {f: power for f, power in term if not is_shared(f.atom)}
    if not inside:
        return term, c * sync.shards
    total, layout = _as_total(inside)
    assert isinstance(total, Total)
    if total.sync.names:
        if total.sync.groups or sync.groups or total.sync.names & sync.names:
            raise Mismatch("it sums across devices twice")
        sync = Sync(total.sync.names | sync.names, None, total.sync.shards * sync.shards)
    outside = [(f, power) for f, power in term if f not in inside]
    return product([*outside, (Factor(replace(total, sync=sync), layout), 1)]), c


class Statistics:
    """What a norm would compute, given its sum of squares. All is laid out in its input."""

    def __init__(self, squares: Total, layout: Layout) -> None:
        """`layout` is that of the sum of squares in any array."""
        x, self.squares = squares.of, squares
        self.kept = compose(layout, inverse(layout, x.size))
        digits, low = [], x.size
        for size, stride in self.kept:
            low //= size
            digits += [] if stride else [(size, low)]
        self.reduced = tuple(digits)
        self.x = Sum.of(x, whole(x.size))
        mask = Sum.of(*squares.mask) if squares.mask else Sum.number(1)

        def total(values: Sum) -> Sum:
            return (values * mask).summed(self.kept, self.reduced).summed_across(squares.sync)

        self.count = total(Sum.number(1))
        self.mean = total(self.x) * self.count.reciprocal()
        self.mean_square = total(self.x * self.x) * self.count.reciprocal()
        self._centred_var = self.mean_square - self.mean * self.mean

    def var(self, center: bool) -> Sum:
        return self._centred_var if center else self.mean_square

    def normalized(self, divisor: Divisor) -> Sum:
        deviations = self.x - self.mean if divisor.center else self.x
        return deviations * Sum.of(divisor, self.kept, -1)
