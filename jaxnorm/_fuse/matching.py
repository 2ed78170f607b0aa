"""Finds each root of a sum of squares, and proves that what follows it is a norm."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax.numpy as jnp

from jaxnorm._backends.spec import Activation, Shape, working_dtype
from jaxnorm._backends.xla.values import FLUSH_MARGIN
from jaxnorm._core.routing import Route
from jaxnorm._fuse import layouts
from jaxnorm._fuse.algebra import NO_NORM, Divisor, Factor, Statistics, Sum, Total, is_mask
from jaxnorm._fuse.layouts import Layout, Mismatch
from jaxnorm._fuse.program import Program, Step, Value, holds, precision
from jaxnorm._fuse.reading import Reading

_MOST_STEPS = 64  # in any one search
_DTYPES = ("float16", "bfloat16", "float32", "float64")
_WRONG_AXES = "its statistics are broadcast along other axes than they were taken over"
DIFFERENTIATED = "it is already differentiated: put fuse inside grad, around the loss"


@dataclass(frozen=True)
class Norm:
    """`result = activation(normalized x * scale + bias + skip)`. The sums are laid out in `x`."""

    anchor: Step  # the root, or a call of one of our own layers
    read: Reading
    statistics: Statistics
    divisor: Divisor
    scale: Sum
    bias: Sum
    result: Value
    layout: Layout  # of x in the result
    skip: tuple[Value, Layout] | None = None  # with its layout in x
    activation: Activation | None = None
    addends: tuple[Value, ...] = ()  # of x, if the norm is to add them
    route: Route | None = None  # if it is one of our own layers already
    # The program's values that are multiples of the "mean" or the "var", with the layout of those.
    shared: dict[Value, tuple[str, Layout, float]] = field(default_factory=dict)

    @property
    def x(self) -> Value:
        return self.read.x

    @property
    def factors(self) -> list[Factor]:
        """Those of the scale and the bias, and the mask."""
        mask = self.divisor.squares.mask
        return [*self.scale.factors(), *self.bias.factors(), *([mask] if mask else [])]

    @property
    def shape(self) -> Shape:
        """That of `x`, with an axis split where it holds groups."""
        placed = [self.statistics.kept, *(factor.layout for factor in self.factors)]
        return layouts.refined(self.x.shape, placed)

    @property
    def reduced(self) -> set[int]:
        shape = self.shape
        kept = layouts.varying_axes(self.statistics.kept, shape)
        return {axis for axis, n in enumerate(shape) if n > 1 and axis not in kept}

    @property
    def features(self) -> set[int]:
        factors, shape = self.scale.factors() | self.bias.factors(), self.shape
        return set().union(*(layouts.varying_axes(factor.layout, shape) for factor in factors))

    @property
    def operands(self) -> set[Value]:
        others = {f.atom for f in self.factors if isinstance(f.atom, Value)}
        return {*(self.addends or [self.x]), *(self.skip or ())[:1], *others}


def squared_value(step: Step) -> Value | None:
    """If `step` is the root of a sum of squares that then divides something, what was squared."""
    if step.kind != "power" or step.exponent not in (0.5, -0.5):
        return None
    queue = [(step.operands[0], False)]
    for _, (value, is_summed) in zip(range(_MOST_STEPS), queue, strict=False):
        if value.step is None or value.number is not None or value.kind in ("opaque", "norm"):
            continue
        is_summed |= value.kind in ("sum", "dot", "running")
        if is_summed and (square := _square(value.step)) and square.size > 1:
            return square if _divides(step.results[0], square.size) else None
        queue += [(operand, is_summed) for operand in value.operands]
    return None


def _square(step: Step) -> Value | None:
    if step.kind == "power" and step.exponent == 2:
        first = step.operands[0]
        return first.operands[0] if first.kind == "abs" else first
    if step.kind in ("mul", "dot") and len({_origin(v) for v in step.operands}) == 1:
        return step.operands[0]
    return None


def _origin(value: Value) -> Value:
    return [value, *_inputs_behind(value)][-1]


def _divides(root: Value, size: int) -> bool:
    """Whether it comes to be a factor or a divisor of an array as large as the squares."""
    queue, least = [root], min(size, root.size + 1)
    for _, value in zip(range(_MOST_STEPS), queue, strict=False):
        for user in value.users:
            if user.kind in ("mul", "div", "dot") and user.results[0].size >= least:
                return True
            if user.kind not in ("opaque", "norm", "sum"):
                queue += user.results
    return False


def _inputs_behind(value: Value) -> Iterator[Value]:
    """What `value` may be a copy of, or a masked or centred form of, nearest first."""
    sums = 0
    for _ in range(12):
        operands = [v for v in value.operands if _is_dense(v) and v.size == value.size]
        sums += value.kind in ("add", "sub")
        is_readable = value.kind in ("view", "mark", "select", "mul", "add", "sub", "neg")
        if not (is_readable or _widens(value)) or len(operands) != 1 or sums > 1:
            return
        yield (value := operands[0])


def _is_dense(value: Value) -> bool:
    """Not a constant, a mask, or a broadcast of a smaller array."""
    size = value.size
    while value.kind in ("view", "mark", "round"):
        value = value.operands[0]
    return value.number is None and not value.is_mask and value.size == size


def _widens(value: Value) -> bool:
    if value.step is None or value.step.name != "convert_element_type" or value.kind != "round":
        return False
    return holds(precision(value.dtype), precision(value.operands[0].dtype))


def match(program: Program, root: Step, squared: Value) -> Norm:
    """The norm with the nearest input. One that centres is preferred, since it does more."""
    if root.is_differentiated:
        raise Mismatch(DIFFERENTIATED)
    plain: Norm | None = None
    obstacle = centred = None
    for x in [squared, *_inputs_behind(squared)]:
        # Our function widens for itself, though not to float64.
        if x.dtype.name not in _DTYPES or (_widens(x) and x.dtype.itemsize < 8):
            continue
        read = Reading(program, x)
        try:
            norm = _follow(read, root)
        except Mismatch as mismatch:
            centred = centred or (mismatch if read.saw_centring else None)
            obstacle = obstacle or mismatch
            continue
        if norm.divisor.center:
            return norm
        plain = plain or norm
    if plain is None or centred:
        raise centred or obstacle or Mismatch(f"its input is {squared.dtype}")
    return plain


def _follow(read: Reading, root: Step) -> Norm:
    """The first value after the root that is a whole norm."""
    read(root.results[0])
    if root.results[0] in read.obstacles or not read.involves_x(read(root.results[0])):
        raise _first(read.obstacles) or Mismatch(NO_NORM)
    queue, seen = [(root.index, root)], {root}
    mismatch = Mismatch("its statistics are not applied to the array that they were taken from")
    while queue and len(seen) < _MOST_STEPS:
        for value in heapq.heappop(queue)[1].results:
            if not read.involves_x(sum_ := read(value)):
                continue
            if any(factor.atom is read.x for factor in sum_.factors()):
                try:
                    return as_norm(read, root, value)
                except Mismatch as error:
                    mismatch = error
            for user in set(value.users) - seen:
                if user.kind not in ("opaque", "norm", "sum"):
                    seen.add(user)
                    heapq.heappush(queue, (user.index, user))
    raise _first({v: why for v, why in read.obstacles.items() if v.size < read.x.size}) or mismatch


def _first(obstacles: dict[Value, Mismatch]) -> Mismatch | None:
    first = min(obstacles, key=lambda value: value.index, default=None)
    return Mismatch(*obstacles[first].args) if first else None


def as_norm(read: Reading, anchor: Step, value: Value) -> Norm:
    """Raises unless `value` is the normalized input, times a scale and plus a bias."""
    x, formula = read.x, read(value)
    inputs = [factor for factor in formula.factors() if factor.atom is x]
    divisors = [factor for factor in formula.factors() if isinstance(factor.atom, Divisor)]
    if len(inputs) != 1 or len(divisors) != 1 or value.dtype.name not in _DTYPES:
        raise Mismatch(NO_NORM)
    layout, (divisor, place) = inputs[0].layout, divisors[0]
    assert isinstance(divisor, Divisor)
    if not value.size == x.size == layouts.span(layout):
        raise Mismatch(_WRONG_AXES)
    formula = formula.through(layouts.inverse(layout, x.size))
    statistics = Statistics(divisor.squares, place)
    if any(f.atom == divisor and f.layout != statistics.kept for f in formula.factors()):
        raise Mismatch(_WRONG_AXES)
    unit = (statistics.x * Sum.of(divisor, statistics.kept, -1)).reciprocal()
    scale = formula.where(lambda atoms: x in atoms) * unit
    bias = formula.where(lambda atoms: not any(map(read.is_of_x, atoms)))
    ratio = formula.ratio(statistics.normalized(divisor) * scale + bias, read.tolerance)
    atoms = {factor.atom for factor in scale.factors() | bias.factors()}
    if ratio is None or not all(isinstance(atom, Value) and atom is not x for atom in atoms):
        centring = "it divides by the deviation, but does not subtract the same mean"
        raise Mismatch(centring if divisor.center else NO_NORM)
    # `where` hides NaN and a product does not. Our function reads only its own padding as 0.
    masks = {f for f in scale.factors() | bias.factors() if is_mask(f.atom)}
    if masks - {divisor.squares.mask}:
        raise Mismatch("it masks its result with another mask than its statistics")
    norm = Norm(anchor, read, statistics, divisor, scale, bias, value, layout)
    _check_served(norm)
    return norm


def _check_served(norm: Norm) -> None:
    """Raises where our function would not give the formula's value."""
    divisor, squares = norm.divisor, norm.divisor.squares
    if not norm.reduced and not squares.sync.names:
        raise Mismatch("it averages over a single value")
    least = divisor.epsilon if divisor.rule == "inside" else divisor.epsilon**2
    if 0 < least < FLUSH_MARGIN * float(jnp.finfo(working_dtype(norm.x.dtype)).tiny):
        raise Mismatch("its epsilon is too small for jaxnorm's arithmetic")
    if squares.mask and norm.read.floors_count and not (divisor.rule == "inside" and least):
        raise Mismatch("it has no epsilon inside the root for an input that is wholly masked")
    if not math.isfinite(least):
        raise Mismatch("its epsilon is not finite")


def own_layer(program: Program, step: Step) -> Norm:
    """A call of one of our own layers, as if it had been matched."""
    spec, route = step.params["spec"], step.params["route"]
    given = dict(zip(step.params["operands"], step.operands, strict=True))
    results = dict(zip(step.params["results"], step.results, strict=True))
    x = results.get("total", given["x"])
    read, axes = Reading(program, x), range(len(x.shape))

    def placed(name: str, default: float) -> Sum:
        if name not in given:
            return Sum.number(default)
        value = given[name]
        return Sum.of(value, layouts.broadcast(value.shape, x.shape, axes))

    kept = layouts.merged(
        (n, 0 if a in spec.reduced else math.prod(x.shape[a + 1 :])) for a, n in enumerate(x.shape)
    )
    squares = Total(x, 2, next(iter(placed("mask", 1).factors()), None))
    statistics = Statistics(squares, kept)
    divisor = Divisor(squares, spec.center, spec.epsilon, spec.epsilon_rule)
    scale, bias, whole = placed("scale", 1), placed("bias", 0), layouts.whole(x.size)
    measured = layouts.along(x.shape, [axis for axis in axes if axis not in spec.reduced])
    read.sums[results["y"]] = statistics.normalized(divisor) * scale + bias
    read.sums[results["var"]] = statistics.var(spec.center).through(measured)
    read.sums[results["mean"]] = statistics.mean.through(measured) * spec.center
    return Norm(
        *(step, read, statistics, divisor, scale, bias, results["y"], whole),
        skip=(given["skip"], whole) if "skip" in given else None,
        activation=spec.activation,
        addends=(given["x"], given["residual"]) if "residual" in given else (),
        route=route,
    )
