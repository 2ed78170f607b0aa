"""Finds each norm's call a place among the equations, none of which may move to make room.

The call must come after its operands are made, and before anything reads one of its outputs.
Where no place suits the longest form of a norm, a shorter form is taken.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress

from jaxnorm._core.meshes import varying_type
from jaxnorm._fuse import layouts, neighbours, padding
from jaxnorm._fuse.algebra import Factor, Total
from jaxnorm._fuse.graph import Graph, Step, Value
from jaxnorm._fuse.layouts import Mismatch
from jaxnorm._fuse.matching import Norm
from jaxnorm._fuse.padding import Behaviour
from jaxnorm._fuse.patch import Patch, freeze
from jaxnorm._fuse.replacement import Output

# The steps of a parameter that are cheap enough to count as part of the norm.
_PREPARING = ("view", "mark", "round", "part", "add", "sub", "mul", "neg")
_LONGEST_PRELUDE = 16
_TOO_LATE = "one of its operands is made after its statistics are used"


def _statistic(norm: Norm, value: Value) -> Output | None:
    """If `value` is a multiple of the norm's mean or of its variance."""
    read, center = norm.read, norm.divisor.center
    sum_ = read.sums.get(value.original)
    if sum_ is None or varying_type(norm.x.type) != varying_type(norm.result.type):
        return None
    totals = [f for f in sum_.factors() if isinstance(f.atom, Total) and f.atom.of is norm.x]
    formulas = {"var": norm.statistics.var(center)}
    if center:
        formulas["mean"] = norm.statistics.mean
    for total in totals[:1]:
        for name, formula in formulas.items():
            with suppress(Mismatch):
                if ratio := sum_.ratio(formula.through(total.layout), read.tolerance):
                    return Output(name, value.type, value.shape, total.layout, ratio)
    return None


def _check_constraints(norm: Norm) -> None:
    """The call puts each sharding constraint on its result, which must lie as that value did."""
    for step in norm.steps:
        if step.is_constraint:
            (value,) = step.results
            is_alike = Factor(norm.x, norm.layout) in norm.read(value).factors()
            if not is_alike or value.shape != norm.result.shape:
                raise Mismatch("it asks for a sharding at a step that one call would not have")


def _has_gained(norm: Norm) -> bool:
    """Whether one of our own layers does more than it did."""
    anchor = norm.read.anchor
    has_operands = {v.original for v in norm.operands} != {v.original for v in anchor.operands}
    return has_operands or norm.activation != anchor.params["spec"].activation


def _forms(stages: list[Norm], taken: set[Step]) -> list[tuple[Norm, bool]]:
    """Best first, each with whether it hands out its statistics."""
    norms = [n for stage in stages[::-1] for n in (*neighbours.with_residual(stage, taken), stage)]
    if stages[0].is_own_layer:
        return [(norm, True) for norm in norms if _has_gained(norm)]
    if stages[0].divisor.center:  # the program's own variance may be inaccurate
        return [(norm, shares) for shares in (True, False) for norm in norms]
    return [(norm, shares) for norm in norms for shares in (True, False)]


class Placer:
    """Makes the patches of one graph, in the order of their roots."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.taken: set[Step] = set()  # the ends and the neighbours of the norms so far
        self._made_at: dict[Value, int] = {}  # by a call, at this position
        self._first_read: dict[Value, int] = {}  # by a call
        self._starts: dict[object, int] = {}  # the first position of each inlined `jit`
        for position, owner in enumerate(graph.owners):
            self._starts.setdefault(owner, position)

    def patch(self, first: Norm) -> Patch | None:
        """`None` for a layer of ours that gains nothing."""
        stages, reason = neighbours.stages(first, self.taken), ""
        for norm, shares in _forms(stages, self.taken):
            try:
                patch = self._place(norm, shares)
            except Mismatch as mismatch:
                reason = str(mismatch)
                continue
            self.taken.update(s.result.step for s in stages if s.result.step in norm.steps)
            if norm.addends:
                self.taken.update(step for step in norm.steps if step.results[0].original is norm.x)
            return patch
        if first.is_own_layer:
            return None
        raise Mismatch(reason)

    def _place(self, norm: Norm, shares: bool) -> Patch:
        _check_constraints(norm)
        behaviours: defaultdict[Value, Behaviour] = defaultdict(Behaviour)
        if norm.mask and not norm.is_own_layer:
            behaviours.update(padding.behaviours(norm.read, norm.steps))
        leaks, leaks_if_empty, is_nan_if_empty = behaviours[norm.result]
        if leaks != leaks_if_empty and not is_nan_if_empty:
            raise Mismatch("it masks its mean by a product, but all else by where")
        outputs, latest = self._outputs(norm, shares, behaviours)
        earliest, prelude = self._operands_before(norm, latest, outputs.keys())
        # Inside an inlined `jit`, the call would keep it from being put back whole.
        start = self._starts[self.graph.owners[latest]]
        position = start if start >= earliest else latest
        donations, first = self.graph.donations, norm.steps[0].index
        if bisect.bisect_left(donations, first) < bisect.bisect_left(donations, position):
            raise Mismatch("a call between its steps donates an array")
        for value in outputs:
            self._made_at[value] = max(position, value.index)
        for value in [*norm.operands, *(v for step in prelude for v in step.operands)]:
            self._first_read[value] = min(position, self._first_read.get(value, position))
        return freeze(norm, outputs, behaviours[norm.result], position, prelude)

    def _outputs(
        self, norm: Norm, shares: bool, behaviours: dict[Value, Behaviour]
    ) -> tuple[dict[Value, Output], int]:
        """What the call gives the rest of the program, and the last position that is in time."""
        result, whole = norm.result, layouts.whole(norm.x.size)
        outputs = {result: Output("y", result.type, result.shape, norm.layout)}
        latest = min(result.index, self._first_read.get(result, result.index + 1) - 1)
        replaced, operands = set(norm.steps), norm.operands
        for step in reversed(norm.steps):
            for value in step.results:
                readers = [user.index for user in value.users if user not in replaced]
                if value in self._first_read:
                    readers.append(self._first_read[value] - 1)
                # Another norm that reads a twin of this value takes this one as its operand.
                has_twin = any(t.step not in norm.steps for t in self.graph.twins.get(value, ()))
                is_needed = readers or value.is_result or value in operands or has_twin
                if value is result or value in self._made_at or not is_needed:
                    continue
                output = None
                if value.original is norm.x:
                    output = Output("total", value.type, value.shape, whole)
                elif shares and behaviours[value] == behaviours[result]:
                    output = _statistic(norm, value)
                if output:
                    outputs[value] = output
                    latest = min([latest, *readers])
                elif step.kind == "norm":
                    raise Mismatch("the layer would have to run twice")
                else:
                    replaced.discard(step)
        return outputs, latest

    def _operands_before(
        self, norm: Norm, latest: int, outputs: Collection[Value]
    ) -> tuple[int, list[Step]]:
        """The first position at which the operands are there, and the steps to bring forward."""
        earliest, pending = 0, list(norm.operands)
        prelude: set[Step] = set()
        while pending:
            value = pending.pop()
            made_at, step = self._made_at.get(value, value.index), value.step
            if value in outputs:
                raise Mismatch(_TOO_LATE)
            if made_at < latest:
                earliest = max(earliest, made_at + 1)
            elif step and step not in prelude:
                is_cheap = step.kind in _PREPARING and value.size < norm.x.size
                if value in self._made_at or not is_cheap or len(prelude) == _LONGEST_PRELUDE:
                    raise Mismatch(_TOO_LATE)
                prelude.add(step)
                pending += step.operands
        for step in prelude:
            users = (user for value in step.results for user in value.users)
            if not all(user in prelude or user in norm.steps for user in users):
                raise Mismatch(_TOO_LATE)
        return earliest, sorted(prelude, key=lambda step: step.index)
