"""Whether a hand-written layer is a layer or RMS norm, and running it as one.

The decision is made from the jaxpr of the very call, every time that it is traced. So it holds for
each instance's own epsilon, options and dtypes, and any other call keeps the layer's own code.
"""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.spec import working_dtype
from jaxnorm._core.trees import split_arrays
from jaxnorm._functional.layer import layer_norm, rms_norm
from jaxnorm._modules.audit.algebra import ONE, Mean, Parameter, Root, Sum, X, product
from jaxnorm._modules.audit.program import Program
from jaxnorm._modules.audit.reading import NotANorm, Reader, variance

# A layer alone: (variables, args, kwargs) -> (result, the variables afterwards)
Alone = Callable[[Any, Any, Any], tuple[Any, Any]]

_OTHER_FORMULA = "its formula is not that of a layer or RMS norm"

# True while a layer is traced to see what it computes. Its own code must run then.
is_reading: ContextVar[bool] = ContextVar("is_reading", default=False)


class NearlyANorm(NotANorm):
    """The layer takes a sum and a root, so it belongs in a report whatever it is called."""


class Formula(NamedTuple):
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, whose last two are sums of parameters."""

    axes: tuple[int, ...]
    center: bool
    epsilon: float
    scale: Sum
    bias: Sum


def _divisor(root: Root) -> tuple[tuple[int, ...], bool, float, float]:
    """The axes, the centring, epsilon and `k` of `k * (var + epsilon)`."""
    terms, factors = dict(root.of.terms), root.of.factors()
    if any(isinstance(factor, Root) for factor in factors):
        raise NotANorm("it adds something, such as epsilon, outside the root")
    squares = next((f for f in factors if isinstance(f, Mean) and f.power == 2), None)
    k = terms.get(product([(squares, 1)]), 0)
    if squares is None or k <= 0 or not 0 <= terms.get(ONE, 0) < math.inf:
        raise NotANorm(_OTHER_FORMULA)
    center, epsilon = Mean(1, squares.axes) in factors, terms.get(ONE, 0) / k
    expected = variance(squares.axes, center=center) + Sum.number(epsilon)
    if not root.of.is_close(Sum.number(k) * expected):
        raise NotANorm(_OTHER_FORMULA)
    return squares.axes, center, epsilon, k


def _formula(y: Sum) -> Formula:
    roots = [factor for factor in y.factors() if isinstance(factor, Root)]
    if len(roots) != 1:
        raise NotANorm(_OTHER_FORMULA)
    axes, center, epsilon, k = _divisor(roots[0])

    def times(factors: frozenset[Any]) -> Sum:
        """The sum of parameters that these factors are multiplied by."""
        rests = ((term - factors, c) for term, c in y.terms if factors <= term)
        return Sum.of((r, c) for r, c in rests if all(isinstance(f, Parameter) for f, _ in r))

    scale, bias = times(product([(X, 1), (roots[0], -0.5)])), times(ONE)
    centred = Sum.factor(X) - Sum.factor(Mean(1, axes)) if center else Sum.factor(X)
    if not scale.terms or not y.is_close(centred * Sum.factor(roots[0], -0.5) * scale + bias):
        raise NotANorm(_OTHER_FORMULA)
    plain = Sum.of((term, 1.0) for term, _ in scale.terms)
    if not (scale * scale).is_close(plain * plain * Sum.number(k)):
        raise NotANorm("it has an unbiased variance, or another constant factor")
    return Formula(axes, center, epsilon, plain, bias)


@dataclass(frozen=True)
class Norm:
    """A traced call, one step of which is a norm. The steps after it run as they were written."""

    program: Program
    x: int
    step: int
    formula: Formula

    def __str__(self) -> str:
        kind = "layer norm" if self.formula.center else "RMS norm"
        return f"{kind} with epsilon {self.formula.epsilon:.3g}"

    def __call__(self, arrays: list[Array]) -> Array:
        known, formula = dict(enumerate(arrays)), self.formula
        x, dtype = jnp.asarray(known[self.x]), self.program.steps[self.step].type.dtype
        full = [n if axis in formula.axes else 1 for axis, n in enumerate(x.shape)]

        def array(parameters: Sum) -> Array:
            total = jnp.zeros(full, working_dtype(x.dtype, dtype))
            for term, coefficient in sorted(parameters.terms, key=repr):
                factors: Any = sorted(term, key=repr)
                values = ((self.program.run(f.number, known), int(p)) for f, p in factors)
                total += coefficient * math.prod(
                    jnp.asarray(v, total.dtype) ** p for v, p in values
                )
            return total

        known[self.step] = (layer_norm if formula.center else rms_norm)(
            x,
            None if formula.scale == Sum.number(1) else array(formula.scale),
            bias=array(formula.bias) if formula.bias.terms else None,
            axis=formula.axes,
            epsilon=formula.epsilon,
            dtype=dtype,
        )
        return self.program.run(self.program.results[0], known)


def _find_norm(program: Program, x: int) -> Norm:
    reader, result = Reader(program, x), program.results[0]

    def bits(step: int) -> int:
        return jnp.finfo(program.steps[step].type.dtype).nmant

    def formula(step: int) -> Formula:
        value = reader.values.get(step)
        shape = program.steps[step].type.shape
        if value is None or (shape, value.along) != (reader.shape, reader.x.along):
            raise NotANorm(_OTHER_FORMULA)
        return _formula(value.sum)

    def rounds_a_norm(step: int) -> bool:
        try:
            return bits(step) < max(bits(result), 23) and bool(formula(step))
        except NotANorm:
            return False

    formula(result)
    # Ours ends where the layer first rounds a normalized value, as Llama does before its weight.
    step = next(filter(rounds_a_norm, reader.values), result)
    coarsest = min(bits(x), bits(step), 23)
    if any(bits(n) < coarsest for n in program.needed(step) if n in reader.values):
        raise NotANorm("it rounds to a narrower dtype on the way")
    return Norm(program, x, step, formula(step))


def _identities(tree: Any) -> Any:
    return jax.tree.structure(tree), list(map(id, jax.tree.leaves(tree)))


def recognize(alone: Alone, variables: Any, args: Any, kwargs: Any) -> Norm:
    """The norm that this call computes, to be called on its arrays. Otherwise, `NotANorm`."""
    arrays, rebuild = split_arrays((variables, args, kwargs))
    stored = len(split_arrays(variables)[0])
    if len(arrays) != stored + 1:
        raise NotANorm("its call does not take exactly one array")
    if not jnp.issubdtype(arrays[-1].dtype, jnp.floating):
        raise NotANorm(f"its input has dtype {arrays[-1].dtype}")

    def call(arrays: list[Array]) -> Array:
        variables, args, kwargs = rebuild(arrays)
        before = _identities(variables)
        result, after = alone(variables, args, kwargs)
        if _identities(after) != before:
            raise NotANorm("it changes its variables")
        if not isinstance(result, Array):
            raise NotANorm("its result is not one array")
        return result

    token = is_reading.set(True)
    try:
        jaxpr = jax.make_jaxpr(call)(arrays)
    except NotANorm:
        raise
    except Exception as error:  # the layer's own code, which may raise anything
        raise NotANorm(f"it cannot be traced alone ({describe(error)})") from error
    finally:
        is_reading.reset(token)
    if jaxpr.effects:
        raise NotANorm("it has a side effect")
    program = Program.of(jaxpr)
    try:
        return _find_norm(program, stored)
    except NotANorm as refusal:
        names = {step.name for step in program.steps if step.equation}
        if "reduce_sum" in names and names & {"sqrt", "rsqrt", "pow"}:
            raise NearlyANorm(*refusal.args) from None
        raise


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]:.120}"


def run_as_norm(alone: Alone, variables: Any, args: Any, kwargs: Any) -> Array | None:
    """The call's result from one of our functions, or `None` if the layer must run itself."""
    try:
        norm = recognize(alone, variables, args, kwargs)
    except NotANorm:
        return None
    return norm(split_arrays((variables, args, kwargs))[0])
