"""A jaxpr as one list of steps, of which any part can be run again."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, primitives


class Step(NamedTuple):
    """One array. Without an equation it is an input or a constant."""

    type: Any
    equation: Any = None
    operands: tuple[int, ...] = ()  # numbers of earlier steps

    @property
    def name(self) -> str:
        return self.equation.primitive.name


@dataclass
class Program:
    """The inputs are the first steps. Calls of jitted functions, such as `jnp.var`, are inlined."""

    steps: list[Step] = field(default_factory=list)
    constants: dict[int, Any] = field(default_factory=dict)
    results: list[int] = field(default_factory=list)

    @staticmethod
    def of(closed_jaxpr: Any) -> "Program":
        program = Program([Step(aval) for aval in closed_jaxpr.in_avals])
        program.results = program._inline(closed_jaxpr, range(len(program.steps)))
        return program

    def _append(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def _constant(self, aval: Any, value: Any) -> int:
        self.constants[len(self.steps)] = value
        return self._append(Step(aval))

    def _inline(self, closed_jaxpr: Any, inputs: Sequence[int]) -> list[int]:
        jaxpr = closed_jaxpr.jaxpr
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, value in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
            numbers[variable] = self._constant(variable.aval, value)

        def number(atom: Any) -> int:
            return (
                self._constant(atom.aval, atom.val) if isinstance(atom, Literal) else numbers[atom]
            )

        for equation in jaxpr.eqns:
            operands = tuple(map(number, equation.invars))
            if equation.primitive is primitives.jit_p:
                results = self._inline(equation.params["jaxpr"], operands)
            else:
                results = [self._append(Step(v.aval, equation, operands)) for v in equation.outvars]
            numbers.update(zip(equation.outvars, results, strict=True))
        return list(map(number, jaxpr.outvars))

    def needed(self, result: int) -> list[int]:
        """The steps that `result` depends on, and itself, in order."""
        found = {result}
        for number in range(result, -1, -1):
            if number in found:
                found.update(self.steps[number].operands)
        return sorted(found)

    def run(self, number: int, known: dict[int, Any]) -> jax.Array:
        """The value of a step that is a plain operation on `known` values and constants."""
        if number in self.constants:
            return self.constants[number]
        if number not in known:
            step = self.steps[number]
            operands = [self.run(operand, known) for operand in step.operands]
            known[number] = step.equation.primitive.bind(*operands, **step.equation.params)
        return known[number]
