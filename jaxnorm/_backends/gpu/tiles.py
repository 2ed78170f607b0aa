"""How the rows of an array are shared out among a GPU's threads."""

import math
from dataclasses import dataclass
from typing import Self

from jaxnorm._backends.operations import Call
from jaxnorm._backends.spec import Spec

THREADS = 128  # in a block: one warpgroup
MAX_WIDTH = 64 * THREADS  # wider rows do not fit in a block's registers
_VALUES_PER_THREAD = 32  # at most, unless a row already has the whole block
_LOAD_BYTES = 16  # the most that a thread can load at once
_MIN_TEAM = 8  # fewer threads would read too short a stretch of memory at a time

# A multiprocessor's, from compute capability 9.0 on.
_REGISTERS = 65536
_MOST_RESIDENT_BLOCKS = 2048 // THREADS
_SHARED_OVERHEAD = 3 * 1024  # for each block: Pallas's scratch for sums, and the driver's own
# Each backward block writes its own sums for the parameter gradients, and a second launch reads
# them. This is their share of the traffic of both passes, which move five large arrays.
_PARTIAL_SUMS_SHARE = 0.05


@dataclass(frozen=True)
class Tiles:
    """`x` seen as `(members, rows, width)`. Each member, from `vmap`, has its own parameters.

    A block holds a tile of `height` whole rows in its registers. `team` threads share a row, and
    take turns at `vector` adjacent values.
    """

    members: int
    rows: int
    width: int
    itemsize: int  # of the narrower of x and y

    @classmethod
    def of(cls, call: Call) -> Self:
        spec, shape = call.spec, call.x.shape
        assert isinstance(spec, Spec)
        members = math.prod(shape[axis] for axis in spec.features if axis not in spec.reduced)
        width = math.prod(shape[axis] for axis in spec.reduced)
        itemsize = min(call.x.dtype.itemsize, spec.dtype.itemsize)
        return cls(members, math.prod(shape) // (members * width), width, itemsize)

    @property
    def _longest_vector(self) -> int:
        """It divides the width, so that every load is aligned."""
        return math.gcd(self.width, _LOAD_BYTES // self.itemsize)

    @property
    def team(self) -> int:
        """A small power of two: the more each thread loads, the more loads are in flight."""
        team = 1
        while team < _MIN_TEAM and 2 * team * self._longest_vector <= self.width:
            team *= 2
        while team < THREADS and team * _VALUES_PER_THREAD < self.width:
            team *= 2
        while team * self.rows < THREADS and 2 * team <= self.width:  # too few rows for a tile
            team *= 2
        return team

    @property
    def vector(self) -> int:
        vector = self._longest_vector
        while self.team * vector > self.width:
            vector //= 2
        return vector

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

    @property
    def resident_blocks(self) -> int:
        """How many backward blocks a multiprocessor has registers for.

        The count of registers is a fit to what ptxas reports in examples/benchmarks.
        """
        values = sum(length for _, length in self.spans) // self.team
        registers = min(max(24 + (16 + self.itemsize) * values // 4, 80) // 8 * 8, 256)
        return min(_REGISTERS // (THREADS * registers), _MOST_RESIDENT_BLOCKS)

    def shared_bytes(self, sums: int) -> int:
        """The shared memory of a backward block, which holds `sums` arrays of a tile's size."""
        return sums * 4 * self.height * sum(length for _, length in self.spans) + _SHARED_OVERHEAD

    def backward_blocks(self, multiprocessors: int, shared_memory: int, sums: int) -> int:
        """For each member: all that can run at once, unless their `sums` would cost too much."""
        resident = min(self.resident_blocks, shared_memory // self.shared_bytes(sums))
        if sums:
            traffic = 5 * self.members * self.rows * self.itemsize
            affordable = _PARTIAL_SUMS_SHARE * traffic / (2 * sums * 4)
            resident = min(resident, max(round(affordable / multiprocessors), 1))
        return min(self.count, max(resident * multiprocessors // self.members, 1))
