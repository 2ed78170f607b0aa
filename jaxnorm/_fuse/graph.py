"""A jaxpr as a graph for the matcher to read. Nothing is ever run from it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxnorm._backends.spec import Shape
from jaxnorm._fuse import equations, layouts, sizes
from jaxnorm._fuse.equations import Equation

_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}
_FOLDS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "mul": np.multiply},
    **{"max": np.maximum, "min": np.minimum, "gt": np.greater, "abs": np.abs},
    **dict.fromkeys(("view", "mark", "stop_gradient"), np.positive),
}
_KEEP_MASKS = ("view", "mark", "fence", "round", "part", "stop_gradient", "mul", "min", "max")


@dataclass(eq=False, repr=False)
class Value:
    """A variable or a literal of the jaxpr."""

    atom: Any
    shape: Shape  # with stand-ins for symbolic sizes
    step: "Step | None" = None  # None for an input or a constant
    array: Any = None  # if it is a constant whose values can be seen
    number: float | None = None  # if every element is this constant
    twin: "Value | None" = None  # the first value that the same step made of the same operands
    users: list["Step"] = field(default_factory=list)
    is_result: bool = False
    serial: int = field(default_factory=itertools.count().__next__)  # orders sets of values

    @property
    def type(self) -> Any:
        return self.atom.aval

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return self.type.dtype

    @property
    def kind(self) -> str:
        return self.step.kind if self.step else "input"

    @property
    def operands(self) -> list["Value"]:
        return self.step.operands if self.step else []

    @property
    def index(self) -> int:
        return self.step.index if self.step else -1

    @property
    def original(self) -> "Value":
        return self.twin or self

    @cached_property
    def is_mask(self) -> bool:
        """Whether it surely holds nothing but 0 and 1, as `1 - padding.astype(float)` does."""
        return self.number is None and _is_binary(self)


def _is_binary(value: Value, depth: int = 8) -> bool:
    if value.dtype == bool or value.number in (0, 1):
        return True
    if value.array is not None:
        array = np.asarray(jax.device_get(value.array))
        # Floats that are all alike are more likely a scale or a bias as it was initialized.
        is_parameter = array.dtype.kind not in "iu" and array.min() == array.max()
        return not is_parameter and bool(((array == 0) | (array == 1)).all())
    if value.kind == "sub" and value.operands[0].number == 1:
        sources = value.operands[1:]
    elif value.kind in (*_KEEP_MASKS, "select"):
        sources = value.operands
    else:
        return False
    return depth > 0 and all(_is_binary(source, depth - 1) for source in sources)


@dataclass(eq=False, repr=False)
class Step:
    """An equation of the jaxpr, or of a small `jit` in it."""

    index: int  # in `Graph.equations`
    equation: Equation
    kind: str
    operands: list[Value]
    results: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return equations.name_of(self.equation)

    @property
    def params(self) -> Mapping[str, Any]:
        return self.equation.params

    @property
    def is_constraint(self) -> bool:
        return self.name == "sharding_constraint"

    @property
    def special_option(self) -> str | None:
        return None if self.kind == "mark" else equations.special_option(self.equation)

    @property
    def exponent(self) -> float | None:
        if self.name == "pow":
            return self.operands[1].number
        return self.params["y"] if self.name == "integer_pow" else _EXPONENTS.get(self.name)

    @property
    def precision(self) -> tuple[int, int]:
        """The bits of exponent and mantissa that it rounds to."""
        if self.name == "reduce_precision":
            return self.params["exponent_bits"], self.params["mantissa_bits"]
        return equations.precision(self.results[0].dtype)

    def view(self) -> layouts.Layout:
        """The layout of a view's operand in its result."""
        shape, result = self.operands[0].shape, self.results[0]
        if self.name == "broadcast_in_dim":
            return layouts.broadcast(shape, result.shape, self.params["broadcast_dimensions"])
        if self.name == "tile":
            copies = [n // size for n, size in zip(result.shape, shape, strict=True)]
            target = sum(zip(copies, shape, strict=True), ())
            return layouts.broadcast(shape, target, range(1, len(target), 2))
        if result.size != self.operands[0].size:
            raise layouts.Mismatch("it reshapes symbolic sizes whose factors are not known")
        order = self.params.get("dimensions" if self.name == "reshape" else "permutation")
        return layouts.along(shape, range(len(shape)) if order is None else order)

    def summed_axes(self) -> tuple[list[int], list[Hashable], Any]:
        """Those of the array, the named ones, and the groups of shards."""
        axes = self.params["axes"]
        own = [int(axis) for axis in axes if isinstance(axis, int | np.integer)]
        return own, [a for a in axes if a not in own], self.params.get("axis_index_groups")

    def stacked_axis(self) -> int:
        return self.params["axis" if self.name == "stack" else "dimension"]

    def place_of(self, part: Value) -> tuple[int, int] | None:
        """The axis and the index, if this result is one whole slice of the operand."""
        shape = self.operands[0].shape
        if self.name == "slice":
            cut = [axis for axis, n in enumerate(part.shape) if n != shape[axis]]
            place = (cut[0], self.params["start_indices"][cut[0]]) if len(cut) == 1 else None
        else:
            is_even = len(self.results) == shape[self.params["axis"]]
            place = (self.params["axis"], self.results.index(part)) if is_even else None
        return place if place and part.size * shape[place[0]] == math.prod(shape) else None


def _exact_result(step: Step, numbers: Sequence[Any]) -> Any:
    """Of a step on constants, before it is rounded, or `None` if we do not compute it."""
    if step.kind in _FOLDS:
        return _FOLDS[step.kind](*numbers)
    if (step.kind, step.name) == ("round", "convert_element_type"):
        return numbers[0]
    if (step.kind, step.name) == ("sum", "reduce_sum"):
        count, stand_ins = sizes.split(step.operands[0].size // step.results[0].size)
        return None if stand_ins else numbers[0] * count
    if step.kind == "div":
        return numbers[0] / numbers[1]
    return numbers[0] ** step.exponent if step.kind == "power" else None


def _folded(step: Step) -> float | None:
    """The result of a step on constants, in its dtype."""
    if any(operand.number is None for operand in step.operands):
        return None
    with np.errstate(all="ignore"):
        exact = _exact_result(step, [np.float64(operand.number) for operand in step.operands])
        if exact is None or step.special_option:
            return None
        dtype = step.results[0].dtype
        rounded = float(np.asarray(exact).astype(dtype))
    if jnp.issubdtype(dtype, jnp.floating):
        return rounded
    # Integers wrap around or are cut, and float64 does not hold the largest ones.
    return rounded if rounded == exact and abs(rounded) < 2**53 else None


class Graph:
    """The steps that a jaxpr's results and effects need, in order. Use it in a `with` block."""

    def __init__(self, jaxpr: Any, numbers: Sequence[float | None] = ()) -> None:
        """`numbers` are those of the inputs that are known to be constants."""
        bare = equations.opened(jaxpr)
        # All equations, with the small `jit`s inlined, and the jaxpr's own that each came from.
        self.equations: list[Equation] = []
        self.owners: list[Equation] = []
        for equation in bare.eqns:
            parts = equations.inlined(equation) if equations.is_small_jit(equation) else [equation]
            self.equations += parts
            self.owners += [equation] * (len(self.equations) - len(self.owners))
        self.donations = [i for i, e in enumerate(self.equations) if equations.may_donate(e)]
        made = [variable for equation in self.equations for variable in equation.outvars]
        types = (variable.aval for variable in (*bare.constvars, *bare.invars, *made))
        self.symbols = sizes.Symbols.among({n for t in types for n in getattr(t, "shape", ())})

        self.steps: list[Step] = []
        self.twins: defaultdict[Value, list[Value]] = defaultdict(list)  # by their original
        self._originals: dict[Hashable, Value] = {}
        self._values = {variable: self._value(variable) for variable in bare.invars}
        self.inputs = list(self._values.values())
        for value, number in zip(self.inputs, numbers, strict=False):
            value.number = number
        for variable, array in zip(bare.constvars, getattr(jaxpr, "consts", ()), strict=True):
            self._values[variable] = self._constant(variable, array)
        live = equations.live_equations(self.equations, bare.outvars)
        for index, equation in enumerate(self.equations):
            if index in self.donations:
                self._originals.clear()  # they may be gone, so nothing later is their twin
            if equation in live:
                self._add(index, equation)
        self.results = [self.read(atom) for atom in bare.outvars]
        for value in self.results:
            value.is_result = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        """Ends the cycles of references, which would keep a program's constants alive."""
        for step in self.steps:
            step.operands, step.results = [], []

    def _value(self, atom: Any, step: Step | None = None) -> Value:
        shape = getattr(atom.aval, "shape", ())
        if self.symbols.symbols:
            shape = tuple(map(self.symbols.stand_in, shape))
        return Value(atom, shape, step)

    def _constant(self, atom: Any, array: Any) -> Value:
        value = self._value(atom)
        if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
            return value
        if equations.is_plain(atom.aval) and value.size == 1:
            value.number = float(np.asarray(jax.device_get(array)).item())
        elif equations.is_plain(atom.aval):
            value.array = array
        return value

    def read(self, atom: Any) -> Value:
        return self._constant(atom, atom.val) if isinstance(atom, Literal) else self._values[atom]

    def _add(self, index: int, equation: Equation) -> None:
        operands = [self.read(atom) for atom in equation.invars]
        step = Step(index, equation, equations.kind_of(equation), operands)
        step.results = [self._value(variable, step) for variable in equation.outvars]
        self._values.update(zip(equation.outvars, step.results, strict=True))
        self.steps.append(step)
        for operand in dict.fromkeys(operands):
            operand.users.append(step)
        if step.results:
            step.results[0].number = _folded(step)
        if step.kind in ("round", "not", "gt", "add", "sub") and not step.special_option:
            self._find_twin(step)

    def _find_twin(self, step: Step) -> None:
        """A cast, a mask or a sum that is written twice must be read as one value."""
        (value,) = step.results
        operands = (v.original if v.number is None else v.number for v in step.operands)
        key = (step.name, step.precision, value.type, step.equation.ctx, *operands)
        if (original := self._originals.setdefault(key, value)) is not value:
            value.twin = original
            self.twins[original].append(value)
