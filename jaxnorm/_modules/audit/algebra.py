"""Sums of products, in which any two ways to write a norm come out the same.

A factor is the input `X`, the `Mean` of one of its powers, a `Root`, or a `Parameter`.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

Product = frozenset[tuple[Hashable, float]]  # factors, each with its power

X = "x"
ONE: Product = frozenset()


class Mean(NamedTuple):
    power: float  # of x
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    """An array that does not depend on x."""

    number: int  # in its `Program`


@dataclass(frozen=True)
class Root:
    """A sum as one factor, whose power may then be negative or a fraction."""

    of: "Sum"


def product(factors: Iterable[tuple[Hashable, float]]) -> Product:
    powers: defaultdict[Hashable, float] = defaultdict(float)
    for factor, power in factors:
        powers[factor] += power
    return frozenset((factor, power) for factor, power in powers.items() if power)


@dataclass(frozen=True)
class Sum:
    terms: frozenset[tuple[Product, float]]  # products, each with its coefficient

    @staticmethod
    def of(terms: Iterable[tuple[Product, float]]) -> "Sum":
        totals: defaultdict[Product, float] = defaultdict(float)
        for term, coefficient in terms:
            totals[term] += coefficient
        return Sum(frozenset((term, total) for term, total in totals.items() if total))

    @staticmethod
    def number(value: float) -> "Sum":
        return Sum.of([(ONE, value)])

    @staticmethod
    def factor(factor: Hashable, power: float = 1) -> "Sum":
        return Sum.of([(product([(factor, power)]), 1.0)])

    def __add__(self, other: "Sum") -> "Sum":
        return Sum.of([*self.terms, *other.terms])

    def __neg__(self) -> "Sum":
        return Sum.number(-1) * self

    def __sub__(self, other: "Sum") -> "Sum":
        return self + -other

    def __mul__(self, other: "Sum") -> "Sum":
        return Sum.of((product([*a, *b]), c * d) for a, c in self.terms for b, d in other.terms)

    def __pow__(self, power: float) -> "Sum":
        if power in (1, 2):
            return self if power == 1 else self * self
        if len(self.terms) == 1:
            ((term, coefficient),) = self.terms
            # Not for x itself: the root of its square would lose the sign.
            if coefficient > 0 and all(isinstance(factor, Root) for factor, _ in term):
                return Sum.of([(product((f, p * power) for f, p in term), coefficient**power)])
        return Sum.factor(Root(self), power)

    def factors(self) -> set[Hashable]:
        return {factor for term, _ in self.terms for factor, _ in term}

    def averaged(self, axes: tuple[int, ...]) -> "Sum":
        """The mean over `axes`, of a sum whose factors are x and means over the same axes."""

        def mean(term: Product) -> Product:
            return product((Mean(power, axes), 1) if f == X else (f, power) for f, power in term)

        return Sum.of((mean(term), coefficient) for term, coefficient in self.terms)

    def is_close(self, other: "Sum") -> bool:
        """Whether the coefficients differ only as constants that were rounded to float32 do."""
        ours, theirs = dict(self.terms), dict(other.terms)
        return ours.keys() == theirs.keys() and all(
            abs(ours[term] - value) <= 4e-7 * abs(value) for term, value in theirs.items()
        )
