"""Reads a traced layer as algebra, and refuses all but casts, sums, products and roots.

No probe with random input would be sure to show a clip, a dropout or a stopped gradient.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._modules.audit.algebra import Mean, Parameter, Root, Sum, X
from jaxnorm._modules.audit.program import Program, Step

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_MOST_TERMS = 32
_ARITHMETIC: dict[str, Callable[..., Sum]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "div": lambda a, b: a * b**-1,
    "square": lambda a: a**2,
    "sqrt": lambda a: a**0.5,
    "rsqrt": lambda a: a**-0.5,
    "convert_element_type": lambda a: a,
    "copy": lambda a: a,
    "pvary": lambda a: a,  # shard_map's mark on a value
}
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")
_ON_PARAMETERS = (*_ARITHMETIC, *_RESHAPES, "sharding_constraint")
_MEANINGS = {
    **dict.fromkeys(["clamp", "max", "min"], "it clips a value"),
    "stop_gradient": "it stops a gradient",
    "custom_jvp_call": "it calls a function with a derivative of its own",
    "custom_vjp_call": "it calls a function with a derivative of its own",
}


class NotANorm(Exception):
    """Its message is the reason, for the report."""


class Value(NamedTuple):
    """An array that depends on x."""

    sum: Sum
    along: tuple[int | None, ...]  # for each of its axes, the axis of x that it varies along


def variance(axes: tuple[int, ...], *, center: bool) -> Sum:
    squares = Sum.factor(Mean(2, axes))
    return squares - Sum.factor(Mean(1, axes), 2) if center else squares


def _refusal(step: Step) -> NotANorm:
    return NotANorm(_MEANINGS.get(step.name, f"it uses {step.name}"))


class Reader:
    """Fills `values`, for the steps that lead from the input `x` to the program's first result."""

    def __init__(self, program: Program, x: int) -> None:
        self.program, self.shape = program, program.steps[x].type.shape
        along = tuple(axis if n != 1 else None for axis, n in enumerate(self.shape))
        self.x = Value(Sum.factor(X), along)
        self.values = {x: self.x}
        self.numbers: dict[int, float] = {}  # the steps that are one constant throughout
        for number in program.needed(program.results[0]):
            step = program.steps[number]
            if any(operand in self.values for operand in step.operands):
                self.values[number] = self._read(step)
            elif (constant := self._constant(number)) is not None:
                self.numbers[number] = constant
            elif step.equation and step.name not in _ON_PARAMETERS:
                raise _refusal(step)
        for number in self.values:
            if (dtype := program.steps[number].type.dtype).name not in _DTYPES:
                raise NotANorm(f"it computes in {dtype}")

    def _constant(self, number: int) -> float | None:
        step = self.program.steps[number]
        if step.equation is None:
            value = self.program.constants.get(number)
            is_known = value is not None and not isinstance(value, jax.core.Tracer)
            is_real = any(jnp.issubdtype(step.type.dtype, k) for k in (jnp.floating, jnp.integer))
            is_number = is_known and is_real and step.type.size == 1
            return float(np.asarray(value).item()) if is_number else None
        operands = [self.numbers[n] for n in step.operands if n in self.numbers]
        if not operands or len(operands) < len(step.operands):
            return None
        if step.name in (*_RESHAPES, "pvary"):
            return operands[0]
        if step.type.size != 1 or step.name not in (*_ARITHMETIC, "gt", "pow", "integer_pow"):
            return None
        types = [self.program.steps[n].type for n in step.operands]
        arrays = [np.full(t.shape, v, t.dtype) for t, v in zip(types, operands, strict=True)]
        with jax.ensure_compile_time_eval():
            return float(step.equation.primitive.bind(*arrays, **step.equation.params).reshape(()))

    def _read(self, step: Step) -> Value:
        name, first, last = step.name, step.operands[0], step.operands[-1]
        if name == "reduce_sum":
            return self._reduced(step)
        if name in _RESHAPES:
            return self._reshaped(step)
        if name == "select_n" and first in self.numbers:  # jnp.var checks its count
            return self._elementwise(step, lambda a: a, step.operands[1 + int(self.numbers[first])])
        if name == "integer_pow":
            return self._elementwise(step, lambda a: a ** step.equation.params["y"], first)
        if name == "pow" and last in self.numbers:
            return self._elementwise(step, lambda a: a ** self.numbers[last], first)
        if name == "max" and (value := self._variance_beside_zero(step)):
            return value
        if name not in _ARITHMETIC:
            raise _refusal(step)
        return self._elementwise(step, _ARITHMETIC[name], *step.operands)

    def _variance_beside_zero(self, step: Step) -> Value | None:
        """`max(var, 0)` clips nothing but rounding errors."""
        for number, other in (step.operands, step.operands[::-1]):
            if self.numbers.get(other) == 0:
                value = self.values[number]
                axes = [factor.axes for factor in value.sum.factors() if isinstance(factor, Mean)]
                if axes and value.sum.is_close(variance(axes[0], center=True)):
                    return value
        return None

    def _elementwise(self, step: Step, formula: Callable[..., Sum], *operands: int) -> Value:
        along: list[int | None] = [None] * step.type.ndim
        sums = []
        for number in operands:
            if number in self.values:
                sums.append(self.values[number].sum)
                for i, axis in enumerate(self.values[number].along):
                    if axis is not None and along[i] not in (None, axis):
                        raise NotANorm("it combines different axes of its input")
                    along[i] = along[i] if axis is None else axis
            elif number in self.numbers:
                sums.append(Sum.number(self.numbers[number]))
            elif self.program.steps[number].type.ndim in (0, len(self.shape)):
                sums.append(Sum.factor(Parameter(number)))
            else:
                raise NotANorm("a parameter enters its statistics")
        result = formula(*sums)
        if len(result.terms) > _MOST_TERMS:
            raise NotANorm("its formula is longer than a norm's")
        return Value(result, tuple(along))

    def _reshaped(self, step: Step) -> Value:
        value = self.values[step.operands[0]]
        before, after = self.program.steps[step.operands[0]].type.shape, step.type.shape
        if step.name == "broadcast_in_dim":
            places = dict(
                zip(step.equation.params["broadcast_dimensions"], value.along, strict=True)
            )
        else:  # only axes of size 1 may come and go
            old, new = ([i for i, n in enumerate(shape) if n != 1] for shape in (before, after))
            is_transposed = step.name == "reshape" and step.equation.params["dimensions"]
            if is_transposed or [before[i] for i in old] != [after[i] for i in new]:
                raise NotANorm("it regroups the axes of its input")
            places = {j: value.along[i] for i, j in zip(old, new, strict=True)}
        has_parameters = any(isinstance(factor, Parameter) for factor in value.sum.factors())
        if has_parameters and before != after:
            raise NotANorm("it reshapes its result")
        return Value(value.sum, tuple(places.get(i) for i in range(len(after))))

    def _reduced(self, step: Step) -> Value:
        value, axes = self.values[step.operands[0]], tuple(sorted(step.equation.params["axes"]))
        shape = self.program.steps[step.operands[0]].type.shape
        if (shape, value.along) != (self.shape, self.x.along) or any(
            isinstance(f, Root | Parameter) or (isinstance(f, Mean) and f.axes != axes)
            for f in value.sum.factors()
        ):
            raise NotANorm("it sums something other than its input and the squares")
        count = Sum.number(math.prod(shape[axis] for axis in axes))
        along = tuple(axis for i, axis in enumerate(value.along) if i not in axes)
        return Value(count * value.sum.averaged(axes), along)
