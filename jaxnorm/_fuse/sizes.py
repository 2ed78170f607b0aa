"""Symbolic sizes, as from `jax.export`, turned into integers that the layouts can work with.

Each symbol gets a large prime as its stand-in. The layouts only multiply sizes and ask which
divides which, and primes answer that as the symbols would.
"""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import jax

_PRIMES = tuple(itertools.islice((n for n in itertools.count(2**31) if pow(3, n - 1, n) == 1), 256))


def split(size: int) -> tuple[int, list[int]]:
    """The known factor of a size, and the stand-ins in it."""
    stand_ins = []
    for prime in _PRIMES:
        if prime > size:
            break
        while size % prime == 0:
            size //= prime
            stand_ins.append(prime)
    return size, stand_ins


def _without_known_factor(size: Any) -> Any:
    for factor in (2, 3, 5, 7):
        while size % factor == 0:
            size //= factor
    return size


@dataclass(frozen=True)
class Symbols:
    """The symbolic sizes of a program that are no products of the others."""

    symbols: tuple[Any, ...] = ()

    @staticmethod
    def among(sizes: Iterable[Any]) -> "Symbols":
        found = Symbols()
        symbolic = {size for size in sizes if jax.export.is_symbolic_dim(size)}
        for size in sorted(symbolic, key=lambda size: (len(str(size)), str(size))):
            if jax.export.is_symbolic_dim(rest := found._divided(size)[0]):
                found = Symbols((*found.symbols, _without_known_factor(rest)))
        return found

    def _divided(self, size: Any) -> tuple[Any, int]:
        """What is left of a size without the symbols, and the product of their stand-ins."""
        product = 1
        for symbol, prime in zip(self.symbols, _PRIMES, strict=False):
            while jax.export.is_symbolic_dim(size) and size % symbol == 0:
                size, product = size // symbol, product * prime
        return size, product

    def stand_in(self, size: Any) -> int:
        rest, product = self._divided(size)
        return int(rest) * product

    def real(self, size: int) -> Any:
        known, stand_ins = split(size)
        return math.prod((self.symbols[_PRIMES.index(prime)] for prime in stand_ins), start=known)
