"""How the rows of an array are shared out among a GPU's threads."""

import math
from dataclasses import dataclass
from typing import Self

from jaxnorm._backends.spec import Shape, Spec

THREADS = 128  # in a block: one warpgroup
MAX_WIDTH = 64 * THREADS  # wider rows do not fit in a block's registers
_VALUES_PER_THREAD = 32  # at most, unless a row already has the whole block
_MAX_VECTOR = 4  # the longest float32 vector that Mosaic sums across warps
_MIN_TEAM = 8  # fewer threads would read too short a stretch of memory at a time


@dataclass(frozen=True)
class Tiles:
    """`x` seen as `(members, rows, width)`. Each member, from `vmap`, has its own parameters.

    A block holds a tile of `height` whole rows in its registers. `team` threads share a row, and
    take turns at `vector` adjacent values.
    """

    members: int
    rows: int
    width: int

    @classmethod
    def of(cls, spec: Spec, shape: Shape) -> Self:
        members = math.prod(shape[axis] for axis in spec.features if axis not in spec.reduced)
        width = math.prod(shape[axis] for axis in spec.reduced)
        return cls(members, math.prod(shape) // (members * width), width)

    @property
    def vector(self) -> int:
        """It divides the width, so that every load is aligned."""
        return math.gcd(self.width, _MAX_VECTOR)

    @property
    def team(self) -> int:
        """A small power of two: the more each thread loads, the more loads are in flight."""
        team = 1
        while team < _MIN_TEAM and 2 * team * self.vector <= self.width:
            team *= 2
        while team < THREADS and team * _VALUES_PER_THREAD < self.width:
            team *= 2
        return team

    @property
    def height(self) -> int:
        return THREADS // self.team

    @property
    def count(self) -> int:
        """The number of tiles in a member."""
        return math.ceil(self.rows / self.height)

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The start and length of each part of a row: the whole turns, and perhaps one more.

        That one ends with the row, so it overlaps the others.
        """
        turn = self.team * self.vector
        whole = self.width // turn * turn
        return [(0, whole)] if whole == self.width else [(0, whole), (self.width - turn, turn)]
