"""A whole program as one graph, through its calls, loops and branches, and searches in it.

The matcher reads one body at a time. But a parameter comes from the outermost arguments, and a
running average ends in the outermost results.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxnorm._fuse import equations, sizes
from jaxnorm._fuse.equations import Equation
from jaxnorm._fuse.graph import Graph, Step, Value
from jaxnorm._fuse.report import is_our_layer, place
from jaxnorm._fuse.survey import Around, Nested, Survey

COPIES = ("view", "mark", "fence", "round", "stop_gradient")  # the kinds that keep the values
_LONGEST_SEARCH = 256

Condition = Callable[[Value], Any]


def in_order(found: Survey) -> Iterator[tuple[Equation, Nested | None]]:
    """The equations that the sites refer to, each with its own site if it has bodies."""
    nested = {site.anchor: site for site in found.sites if isinstance(site, Nested)}
    previous = None
    for equation, owner in zip(found.equations, found.owners, strict=True):
        if owner not in nested:
            yield equation, None
        elif owner is not previous:
            yield owner, nested[owner]
        previous = owner


def scan_counts(equation: Equation) -> tuple[int, int]:
    """Of its constants and its carries. Only the other operands and results are stacked."""
    body = equations.opened(equations.bodies(equation)[0])

    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))

    carries = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carries, carries


def all_equations(jaxpr: Any) -> Iterator[Equation]:
    for equation in equations.opened(jaxpr).eqns:
        yield equation
        for body in equations.bodies(equation):
            yield from all_equations(body)


class Flow(Graph):
    """It has dead steps too, such as the update of statistics that a loss drops.

    Three more kinds of step cross the border of a body. A "piece" is a loop's slice or a device's
    shard of an operand, a "carry" is a loop's state, and a "join" is a result. A call of one of
    our own layers is always one step of the kind "norm".
    """

    def __init__(self, jaxpr: Any, found: Survey) -> None:
        bare = equations.opened(jaxpr)
        atoms = (v for e in all_equations(jaxpr) for v in (*e.invars, *e.outvars))
        types = (atom.aval for atom in (*bare.invars, *atoms))
        self.symbols = sizes.Symbols.among({n for t in types for n in getattr(t, "shape", ())})
        self.steps, self.twins, self._originals, self._values = [], defaultdict(list), {}, {}
        self.step_at: dict[tuple[Around, Equation], Step] = {}
        self.around: dict[Step, Around] = {}
        self.constants: dict[Value, Any] = {}  # with their arrays
        self.inputs = [self._value(variable) for variable in bare.invars]
        self.results = self._add_body(jaxpr, found, self.inputs, ())
        for value in self.results:
            value.is_result = True

    def _add_body(
        self, jaxpr: Any, found: Survey, inputs: Sequence[Value], around: Around
    ) -> list[Value]:
        bare = equations.opened(jaxpr)
        self._values.update(zip(bare.invars, inputs, strict=True))
        for variable, array in zip(bare.constvars, getattr(jaxpr, "consts", ()), strict=True):
            self._values[variable] = value = self._constant(variable, array)
            self.constants[value] = array
        for equation, site in in_order(found):
            if site and not is_our_layer(site):
                self._add_nested(site, (*around, equation))
                continue
            self._add(len(self.steps), equation)
            step = self.step_at[around, equation] = self.steps[-1]
            self.around[step] = around
            if site or step.name == "jaxnorm_across_vmap":
                step.kind = "norm"
        return [self.read(atom) for atom in bare.outvars]

    def _add_nested(self, site: Nested, around: Around) -> None:
        equation = site.anchor
        name, operands = equations.name_of(equation), [self.read(v) for v in equation.invars]
        is_call = equations.is_call(equation) or name in equations.WITH_OWN_DERIVATIVE
        is_known = is_call or name in equations.LOOPS_AND_BRANCHES
        if not is_known:
            self._add(len(self.steps), equation)
            self.around[self.steps[-1]] = around[:-1]
        outcomes = []
        for body, found in zip(equations.bodies(equation), site.surveys, strict=True):
            variables = equations.opened(body).invars
            inputs = [self._value(variable) for variable in variables]
            is_condition = body is equation.params.get("cond_jaxpr")
            if is_known and not is_condition:
                inputs = self._inputs_of_body(equation, operands, variables)
            results = self._add_body(body, found, inputs, around)
            outcomes += [] if is_condition else [results]
        if not is_known:
            return
        for variable, *sources in zip(equation.outvars, *outcomes, strict=True):
            is_same = is_call and name != "shard_map"
            result = sources[0] if is_same else self._link("join", equation, sources, variable)
            self._values[variable] = result

    def _inputs_of_body(
        self, equation: Equation, operands: list[Value], variables: Sequence[Any]
    ) -> list[Value]:
        name, carries = equations.name_of(equation), range(0)
        if name == "while":
            carries = range(equation.params["body_nconsts"], len(variables))
        elif name in equations.SCANS:
            constants, count = scan_counts(equation)
            carries = range(constants, constants + count)
        inputs = operands[len(operands) - len(variables) :]
        for i, (operand, variable) in enumerate(zip(inputs, variables, strict=True)):
            if i in carries:
                inputs[i] = self._link("carry", equation, [operand], variable)
            elif self._value(variable).shape != operand.shape:
                inputs[i] = self._link("piece", equation, [operand], variable)
        return inputs

    def _link(self, kind: str, equation: Equation, sources: list[Value], variable: Any) -> Value:
        step = Step(len(self.steps), equation, kind, sources)
        step.results = [self._value(variable, step)]
        self.steps.append(step)
        for source in sources:
            source.users.append(step)
        return step.results[0]

    def place(self, step: Step) -> tuple[str, int]:
        return place(step.equation, self.around.get(step, ()))

    def downstream(self, starts: Iterable[Value], barrier: str | None = None) -> set[Value]:
        """These values and all that depends on them, but not by way of a step of that kind."""
        found = set(starts)
        for step in self.steps:
            if step.kind != barrier and not found.isdisjoint(step.operands):
                found.update(step.results)
        return found

    def upstream(self, ends: Iterable[Value], barrier: str | None = None) -> set[Value]:
        found = set(ends)
        for step in reversed(self.steps):
            if step.kind != barrier and not found.isdisjoint(step.results):
                found.update(step.operands)
        return found


def earlier(value: Value) -> list[Value]:
    return value.operands


def later(value: Value) -> list[Value]:
    return [result for user in value.users for result in user.results]


def search(
    starts: Iterable[Value], following: Callable[[Value], list[Value]], may_pass: Condition
) -> dict[Value, Value | None]:
    """The nearby values, nearest first, each with the one that led to it.

    The search ends at a value that it may not pass, but finds that value too.
    """
    found: dict[Value, Value | None] = dict.fromkeys(starts)
    queue = list(found)
    for value in queue:
        if len(found) < _LONGEST_SEARCH and may_pass(value):
            new = [other for other in dict.fromkeys(following(value)) if other not in found]
            found.update(dict.fromkeys(new, value))
            queue += new
    return found


def path_back(start: Value, is_goal: Condition, may_pass: Condition) -> list[Value]:
    """The shortest way by which `start` is made from a goal, which comes first. It may be empty."""
    found = search([start], earlier, may_pass)
    return way_to(next(filter(is_goal, found), None), found)


def way_to(value: Value | None, found: dict[Value, Value | None]) -> list[Value]:
    """From a value that a search has found, back to where the search started."""
    path = []
    while value is not None:
        path.append(value)
        value = found[value]
    return path


def number_beside(value: Value, operand: Value) -> float | None:
    """The other operand of the step that makes `value`, if that is a constant."""
    others = [other for other in value.operands if other is not operand]
    return others[0].number if len(others) == 1 else None
