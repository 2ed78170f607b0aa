"""A jaxpr as a list of steps. All that `fuse` knows of JAX's primitives is in this file."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxnorm._backends.operations import FORWARD
from jaxnorm._backends.spec import Shape
from jaxnorm._core import derivatives
from jaxnorm._core.primitive import operation_p
from jaxnorm._fuse import layouts

# What a primitive is to us. Any other is "opaque", and is only ever run as it stands.
_KINDS = {
    "view": "reshape squeeze transpose broadcast_in_dim tile",
    "mark": "name sharding_constraint pvary copy jaxnorm_mark",
    "round": "convert_element_type reduce_precision",
    "power": "square integer_pow pow sqrt rsqrt",
    "sum": "reduce_sum psum psum_invariant",
    "stack": "stack concatenate",
    "part": "slice unstack split",
    "select": "select_n",
    "dot": "dot_general",
    "running": "cumsum reduce_window_sum",
}
_KIND = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_KIND |= {name: name for name in ("add", "sub", "neg", "mul", "div", "max", "abs", "logistic")}
_KIND |= {name: name for name in ("min", "gt", "not", "stop_gradient")}
_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}
_FOLDS: dict[str, Callable[..., Any]] = {
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "mul": np.multiply},
    **{"max": np.maximum, "min": np.minimum, "gt": np.greater, "abs": np.abs},
    **dict.fromkeys(("view", "mark", "stop_gradient"), lambda number: number),
}
_ENTERED = ("jit", "closed_call", "scan", "while", "cond", "remat2", "shard_map")
_LONGEST_INLINED = 100  # equations


class Sync(NamedTuple):
    """The shards that a sum spans."""

    names: frozenset[Hashable] = frozenset()
    groups: tuple[tuple[int, ...], ...] | None = None
    shards: int = 1


@dataclass(eq=False, repr=False)
class Value:
    type: Any
    step: "Step | None" = None  # None for an input or a constant
    number: float | None = None  # if every element is this constant
    users: list["Step"] = field(default_factory=list)
    is_result: bool = False
    is_binary: bool = False  # whether it holds nothing but 0 and 1
    serial: int = field(default_factory=itertools.count().__next__)  # orders sets of values

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        return self.type.dtype

    @property
    def is_mask(self) -> bool:
        return self.is_binary or self.dtype == bool

    @property
    def kind(self) -> str:
        return self.step.kind if self.step else "input"

    @property
    def operands(self) -> list["Value"]:
        return self.step.operands if self.step else []

    @property
    def index(self) -> int:
        return self.step.index if self.step else -1


@dataclass(eq=False, repr=False)
class Step:
    index: int
    equation: Any
    kind: str
    operands: list[Value]
    source: Any  # of the outermost call that was inlined, with the whole name stack
    results: list[Value] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.equation.params

    @property
    def has_effects(self) -> bool:
        return bool(self.equation.effects) and self.kind != "sum"  # a sum's only names its axes

    @property
    def is_differentiated(self) -> bool:
        """Whether a `grad` or a `jvp` within the program has already been through it."""
        scopes = self.source.name_stack.stack
        return any(type(scope).__name__ == "Transform" and scope.name == "jvp" for scope in scopes)

    @property
    def is_entered(self) -> bool:
        """Whether its bodies may be replaced. Those with a derivative rule of their own may not."""
        return self.name in _ENTERED and not self.is_differentiated

    @property
    def holds_our_layer(self) -> bool:
        """Whether it may be a layer of ours that no single kernel serves."""
        files = (getattr(body, "jaxpr", body).debug_info.func_filename for body in self.bodies())
        return derivatives.__file__ in files or self.name == "jaxnorm_across_vmap"

    @property
    def is_constraint(self) -> bool:
        return self.name == "sharding_constraint"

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
        return precision(self.results[0].dtype)

    def view(self) -> layouts.Layout:
        """The layout of a view's operand in its result."""
        shape, result = self.operands[0].shape, self.results[0]
        if self.name == "broadcast_in_dim":
            return layouts.broadcast(shape, result.shape, self.params["broadcast_dimensions"])
        if self.name == "tile":
            target = sum(zip(self.params["reps"], shape, strict=True), ())
            return layouts.broadcast(shape, target, range(1, len(target), 2))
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

    def frames(self) -> list[tuple[str, int]]:
        """The files and lines that made it, innermost first."""
        traceback = self.source.traceback
        return [(f.file_name, f.line_num) for f in traceback.frames] if traceback else []

    @contextmanager
    def context(self) -> Iterator[None]:
        """The names, the traceback and the mesh that it was traced with."""
        names = source_info_util.current_name_stack() + self.source.name_stack
        source = source_info_util.user_context(self.source.traceback, name_stack=names)
        with source, self.equation.ctx.manager:
            yield

    def bodies(self) -> list[Any]:
        """The jaxprs among its parameters."""
        found = (v for p in self.params.values() for v in (p if type(p) is tuple else [p]))
        return [value for value in found if isinstance(value, Jaxpr | ClosedJaxpr)]

    def numbers(self) -> tuple[float | None, ...]:
        """The constant floats among a called body's inputs, such as an epsilon."""
        if self.name not in ("jit", "closed_call", "remat2", "shard_map"):
            return ()
        return tuple(
            v.number if v.number and precision(v.dtype)[0] else None for v in self.operands
        )

    def mapped_sizes(self) -> Mapping[Hashable, int]:
        return self.params["mesh"].shape if self.name == "shard_map" else {}

    def run(self, arrays: Sequence[Any], replacements: Mapping[Any, Callable[..., Any]]) -> Any:
        """Its results, with a function in place of each body that `replacements` has."""
        primitive, params = self.equation.primitive, dict(self.params)
        if replacements and self.name == "remat2":
            options = {name: params[name] for name in ("prevent_cse", "policy")}
            return jax.checkpoint(replacements[params["jaxpr"]], **options)(*arrays)
        if replacements and self.name == "shard_map":
            options = {n: params[n] for n in ("mesh", "in_specs", "out_specs", "check_vma")}
            options["axis_names"] = params["newly_manual_axes"]
            return jax.shard_map(replacements[params["jaxpr"]], **options)(*arrays)

        def replaced(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(replaced, value))
            if isinstance(value, Jaxpr | ClosedJaxpr) and value in replacements:
                return jax.make_jaxpr(replacements[value])(*value.in_avals)
            return value

        if replacements:
            params = {name: replaced(value) for name, value in params.items()}
        results = primitive.bind(*arrays, **primitive.get_bind_params(params))
        return results if primitive.multiple_results else [results]


def precision(dtype: Any) -> tuple[int, int]:
    if not jnp.issubdtype(dtype, jnp.floating):
        return 0, 0
    return jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant


def holds(wide: tuple[int, int], narrow: tuple[int, int]) -> bool:
    return wide[0] >= narrow[0] > 0 and wide[1] >= narrow[1]


def as_weak(array: jax.Array) -> jax.Array:
    return lax.convert_element_type_p.bind(
        array, new_dtype=array.dtype, weak_type=True, sharding=None
    )


def is_relu(step: Step) -> bool:
    """Whether it has the value and the derivative of `jax.nn.relu`, which `maximum` has not."""
    if step.name != "custom_jvp_call" or len(step.operands) != 1 or len(step.results) != 1:
        return False

    def is_on(value: Value, kind: str, *operands: Value | float) -> bool:
        given = (v if v.number is None else v.number for v in value.operands)
        return value.kind == kind and tuple(given) == operands

    body, like = Program(step.params["call_jaxpr"], {}), step.operands[0].type
    if not is_on(body.results[0], "max", body.inputs[0], 0):
        return False
    with step.context():
        jaxpr = jax.make_jaxpr(partial(jax.jvp, lambda x: step.run([x], {})[0]))([like], [like])
    rule = Program(jaxpr, {})
    (x, tangent), (y, moved) = rule.inputs, rule.results
    is_gated = moved.kind == "select" and is_on(gate := moved.operands[0], "gt", x, 0)
    return is_gated and is_on(moved, "select", gate, 0, tangent) and is_on(y, "opaque", x)


def _is_plain(type_: Any) -> bool:
    """An array of real numbers or booleans, of a known shape that is not empty."""
    if not isinstance(type_, jax.core.ShapedArray) or not isinstance(type_.dtype, np.dtype):
        return False
    is_real = not jnp.issubdtype(type_.dtype, jnp.complexfloating)
    return is_real and all(isinstance(n, int | np.integer) and n > 0 for n in type_.shape)


def _kind(equation: Any) -> str:
    kind = _KIND.get(equation.primitive.name, "opaque")
    if equation.primitive is operation_p and equation.params["op"] is FORWARD:
        kind = "norm"
    if kind == "dot":  # only an elementwise product or a sum of them, not a product of matrices
        (contracted, _), (batch, _) = equation.params["dimension_numbers"]
        if min(v.aval.ndim for v in equation.invars) > len(contracted) + len(batch):
            return "opaque"
    atoms = (*equation.invars, *equation.outvars)
    return kind if kind != "opaque" and all(_is_plain(atom.aval) for atom in atoms) else "opaque"


def _is_inlined(equation: Any) -> bool:
    """A small jitted function of steps that we read, such as `jnp.var`, and with no options."""
    params = equation.params
    if equation.primitive.name != "jit" or len(params["jaxpr"].eqns) > _LONGEST_INLINED:
        return False
    shardings = (*params["in_shardings"], *params["out_shardings"])
    options = (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
    if any(isinstance(s, jax.sharding.Sharding) for s in shardings) or any(options):
        return False
    return not any(params["donated_invars"]) and all(
        _kind(inner) != "opaque" or _is_inlined(inner) for inner in params["jaxpr"].eqns
    )


def _fold(step: Step) -> float | None:
    """The result of a step on constants, in its dtype."""
    numbers: list[Any] = [operand.number for operand in step.operands]
    if step.kind == "opaque" or None in numbers:
        return None
    dtype = step.results[0].dtype
    fold = _FOLDS.get(step.kind)
    if step.name == "convert_element_type":
        fold = _FOLDS["view"]
    elif step.name == "reduce_sum":
        fold = partial(np.multiply, step.operands[0].size // step.results[0].size)
    elif jnp.issubdtype(dtype, jnp.floating) and step.kind in ("div", "power"):
        fold = np.divide if step.kind == "div" else lambda a, *_: a**step.exponent
    with np.errstate(all="ignore"):
        return fold and float(np.asarray(fold(*map(np.float64, numbers))).astype(dtype))


def _is_binary(step: Step) -> bool:
    """Whether it makes a mask of numbers, as `1 - padding.astype(float)` does."""
    if step.kind == "sub" and step.operands[0].number == 1:
        return step.operands[1].is_mask
    return step.kind in ("view", "mark", "round", "mul") and all(v.is_mask for v in step.operands)


class Program:
    """The steps that a jaxpr's results and effects need, in order."""

    def __init__(
        self, jaxpr: Any, mapped_sizes: Mapping[Hashable, int], numbers: Sequence[float | None] = ()
    ) -> None:
        """`numbers` are those of the inputs that are known to be constants."""
        self.steps: list[Step] = []
        self.constants: dict[Value, Any] = {}
        self.mapped_sizes = mapped_sizes  # of the `shard_map`s around it
        self._twins: dict[Hashable, list[Value]] = {}
        self.inputs = [Value(variable.aval) for variable in getattr(jaxpr, "jaxpr", jaxpr).invars]
        for value, number in zip(self.inputs, numbers, strict=False):
            value.number = number
        self.results = self._inline(jaxpr, self.inputs, None)
        for value in self.results:
            value.is_result = True
        live = []
        for step in reversed(self.steps):
            if step.has_effects or any(value.users or value.is_result for value in step.results):
                live.append(step)
                for operand in dict.fromkeys(step.operands):
                    operand.users.append(step)
        self.steps = live[::-1]

    def sync(self, names: Sequence[Hashable], groups: Any) -> Sync:
        if groups is not None:
            if len(set(map(len, groups))) > 1:
                raise layouts.Mismatch("its groups of shards differ in size")
            return Sync(frozenset(names), tuple(map(tuple, groups)), len(groups[0]))
        sizes = (self.mapped_sizes.get(name) or lax.axis_size(name) for name in names)
        return Sync(frozenset(names), None, math.prod(sizes))

    def _constant(self, type_: Any, array: Any) -> Value:
        is_number = _is_plain(type_) and not type_.shape and not isinstance(array, jax.core.Tracer)
        value = Value(type_, number=float(np.asarray(array)) if is_number else None)
        self.constants[value] = array
        return value

    def _inline(self, closed: Any, inputs: Sequence[Value], outer: Any) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, array in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[variable] = self._constant(variable.aval, array)

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, Literal)
            return self._constant(atom.aval, atom.val) if is_literal else values[atom]

        for equation in jaxpr.eqns:
            operands, source = list(map(read, equation.invars)), equation.source_info
            if outer is not None:
                source = outer.replace(name_stack=outer.name_stack + source.name_stack)
            if _is_inlined(equation):
                results = self._inline(equation.params["jaxpr"], operands, source)
            else:
                step = Step(len(self.steps), equation, _kind(equation), operands, source)
                results = self._add(step)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, step: Step) -> list[Value]:
        """A cast, a mask or a sum of two arrays that is written twice becomes one value."""
        step.results = [Value(variable.aval, step) for variable in step.equation.outvars]
        is_flag = step.kind != "opaque" and step.results[0].dtype == bool
        is_sum = step.kind == "add" and all(v.number is None for v in step.operands)
        if step.kind == "round" or is_sum or (is_flag and step.kind in ("not", "gt")):
            operands = (v if v.number is None else v.number for v in step.operands)
            key = (step.name, step.precision, step.results[0].type, *operands)
            if (twins := self._twins.setdefault(key, step.results)) is not step.results:
                return twins
        if step.results:
            step.results[0].number, step.results[0].is_binary = _fold(step), _is_binary(step)
        self.steps.append(step)
        return step.results
