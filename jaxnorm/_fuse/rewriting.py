"""Runs a program with a call of our function in place of each norm."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.spec import Arrays, Shape, working_dtype
from jaxnorm._core import routing
from jaxnorm._core.meshes import sharded_like, vary_along, varying_type
from jaxnorm._functional.general import normalize_axes
from jaxnorm._fuse import layouts, neighbours
from jaxnorm._fuse.algebra import Sum
from jaxnorm._fuse.layouts import Mismatch
from jaxnorm._fuse.matching import Norm, match, own_layer, squared_value
from jaxnorm._fuse.program import Program, Step, Value, as_weak

Known = dict[Any, Any]  # the array of each `Value`

# A body that is called again keeps its function, so that JAX's caches know it too.
_rewritten: weakref.WeakKeyDictionary[Any, dict[Any, "Rewritten"]] = weakref.WeakKeyDictionary()


class Rewritten:
    """The norms of a program, and the function that has our calls in their places."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.findings = _find_norms(program)
        norms = [norm for norm in self.findings.values() if isinstance(norm, Norm)]
        self._calls = {norm.result.step: norm for norm in norms if is_new(norm)}
        self._bodies = {
            step: {jaxpr: body.function for jaxpr, body in self.bodies(step) if body.changes}
            for step in program.steps
            if step.is_entered
        }
        self.changes: bool = bool(self._calls) or any(self._bodies.values())
        inner = (body for step in self._bodies for _, body in self.bodies(step))
        self.has_norms: bool = bool(norms) or any(body.has_norms for body in inner)
        self.function: Callable[..., tuple[Any, ...]] = lambda *arrays: self._run(arrays)

    def bodies(self, step: Step) -> Iterator[tuple[Any, "Rewritten"]]:
        sizes = {**self.program.mapped_sizes, **step.mapped_sizes()}
        numbers = step.numbers()
        for jaxpr in step.bodies():
            versions = _rewritten.setdefault(jaxpr, {})
            if numbers not in versions:
                versions[numbers] = Rewritten(Program(jaxpr, sizes, numbers))
            yield jaxpr, versions[numbers]

    def _operands(self, step: Step) -> set[Value]:
        return self._calls[step].operands if step in self._calls else set(step.operands)

    def _needed(self) -> tuple[list[Step], dict[Value, int]]:
        """The steps that are left, and how many users each value has among them."""
        given = {value for norm in self._calls.values() for value in _by_products(norm)}
        steps, uses = [], defaultdict(int, dict.fromkeys(self.program.results, 1))
        for step in reversed(self.program.steps):
            is_used = any(value in uses and value not in given for value in step.results)
            if is_used or step.has_effects or step in self._calls:
                steps.append(step)
                for value in self._operands(step):
                    uses[value] += 1
        return steps[::-1], dict(uses)

    def _run(self, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        """In order, except that a step which needs a call's by-product waits for that call."""
        known = dict(zip(self.program.inputs, arrays, strict=True)) | self.program.constants
        steps, uses = self._needed()
        waiting: defaultdict[Value, list[Step]] = defaultdict(list)
        ready = steps[::-1]
        while ready:
            operands = self._operands(step := ready.pop())
            if missing := [value for value in operands if value not in known]:
                waiting[missing[0]].append(step)
                continue
            with step.context():
                if step in self._calls:
                    results = _call(self._calls[step], known, uses.keys())
                else:
                    inputs = [known[value] for value in step.operands]
                    outputs = step.run(inputs, self._bodies.get(step, {}))
                    results = dict(zip(step.results, outputs, strict=True))
            known |= results
            woken = [later for value in results for later in waiting.pop(value, ())]
            ready += sorted(woken, key=lambda later: -later.index)
            for value in operands:  # outside jit, this frees the arrays
                uses[value] -= 1
                if not uses[value]:
                    del known[value]
        return tuple(known[value] for value in self.program.results)


def _find_norms(program: Program) -> dict[Step, Norm | str]:
    """By its root, each norm, or the reason why what looks like one is kept."""
    findings: dict[Step, Norm | str] = {}
    taken: set[Step] = set()
    for step in program.steps:
        try:
            if step.kind == "norm" and not step.is_differentiated:
                findings[step] = neighbours.grow(own_layer(program, step), taken)
            elif squared := squared_value(step):
                norm = match(program, step, squared)
                if norm.result.step not in taken:
                    findings[step] = neighbours.grow(norm, taken)
        except Mismatch as mismatch:
            findings[step] = str(mismatch)
    norms = {step: norm for step, norm in findings.items() if isinstance(norm, Norm)}
    ends = {norm.result.step for norm in norms.values() if norm.result.step}
    return findings | {step: neighbours.share(norm, taken, ends) for step, norm in norms.items()}


def is_new(norm: Norm) -> bool:
    """False for a layer of ours that has gained nothing, or cannot give what the program needs."""
    if norm.route is None:
        return True
    step = norm.anchor
    activation = step.params["spec"].activation
    has_gained = norm.operands != set(step.operands) or norm.activation != activation
    others = [value for value in step.results[1:] if value.users or value.is_result]
    return has_gained and set(others) <= set(_by_products(norm))


def _by_products(norm: Norm) -> list[Value]:
    return [*norm.shared, *([norm.x] if norm.addends else [])]


def layer_name(norm: Norm) -> str:
    """What such a norm is usually called. Nothing that is computed depends on it."""
    if norm.route:
        return norm.route.layer
    shape, reduced, features = norm.shape, norm.reduced, norm.features
    if not norm.divisor.center:
        return "l2_normalize" if norm.divisor.squares in norm.read.lengths else "rms_norm"
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    kept = set(axes) - reduced
    is_synced = norm.divisor.squares.sync.names
    if kept and (axes[0] in reduced or not reduced) and (axes[0] == 0 or is_synced):
        return "batch_norm"
    if shape != norm.x.shape or (features & reduced and (features & kept) - {0}):
        return "group_norm"
    is_last = reduced == {len(shape) - 1} or (len(kept) <= 1 and axes[-1] in reduced)
    return "layer_norm" if features & reduced or is_last else "instance_norm"


def _parameter(sum_: Sum, arrays: Known, shape: Shape, dtype: Any) -> Array:
    terms = []
    for term, coefficient in sum_:
        is_needed = coefficient != 1 or not term
        factors = [jnp.full((1,) * len(shape), coefficient, dtype)] if is_needed else []
        for (value, layout), power in sorted(term, key=lambda f: cast(Value, f[0].atom).serial):
            factor = layouts.arrange_compactly(jnp.asarray(arrays[value]), layout, shape)
            factors.append(factor.astype(dtype) if power == 1 else factor.astype(dtype) ** power)
        terms.append(reduce(jnp.multiply, factors))
    return reduce(jnp.add, terms)


def _operands(norm: Norm, arrays: Known) -> Arrays:
    shape, wide = norm.shape, working_dtype(norm.x.dtype, norm.result.dtype)
    inputs = zip(("x", "residual"), norm.addends or [norm.x], strict=False)
    operands = {name: jnp.reshape(arrays[value], shape) for name, value in inputs}
    if norm.scale.factors() or norm.scale.constant() != 1:
        operands["scale"] = _parameter(norm.scale, arrays, shape, wide)
    if norm.bias.terms:
        operands["bias"] = _parameter(norm.bias, arrays, shape, wide)
    if norm.skip:
        operands["skip"] = layouts.arrange(jnp.asarray(arrays[norm.skip[0]]), norm.skip[1], shape)
    if mask := norm.divisor.squares.mask:
        valid = jnp.asarray(arrays[mask.atom], bool)
        operands["mask"] = layouts.arrange_compactly(valid, mask.layout, shape)
    return operands


def _compute(
    norm: Norm, wanted: list[Value], values: list[Value], arrays: list[Any]
) -> list[Array]:
    divisor, sync, shape = norm.divisor, norm.divisor.squares.sync, norm.shape
    outputs = normalize_axes(
        layer_name(norm),
        _operands(norm, dict(zip(values, arrays, strict=True))),
        tuple(sorted(norm.reduced)),
        center=divisor.center,
        epsilon=divisor.epsilon,
        epsilon_rule=divisor.rule,
        activation=norm.activation,
        dtype=norm.result.dtype,
        axis_name=tuple(sorted(sync.names, key=str)) or None,
        axis_index_groups=sync.groups,
        with_statistics=any(value in norm.shared for value in wanted),
        empty_var=None if norm.route else 0 if norm.read.floors_count else math.nan,
    )

    def result(value: Value) -> Array:
        if value is norm.result:
            return layouts.arrange(outputs["y"], norm.layout, value.shape)
        if value is norm.x:
            return outputs["total"].reshape(value.shape)
        name, layout, ratio = norm.shared[value]
        in_x = layouts.broadcast(outputs[name].shape, shape, range(len(shape)))
        statistic = outputs[name] if ratio == 1 else outputs[name] * ratio
        placed = layouts.arrange(statistic, layouts.compose(in_x, layout), value.shape)
        return placed.astype(value.dtype)

    return list(map(result, wanted))


def _call(norm: Norm, known: Known, used: Any) -> Known:
    wanted = [norm.result, *(value for value in _by_products(norm) if value in used)]
    values = sorted(norm.operands, key=lambda value: value.serial)
    compute, arrays = partial(_compute, norm, wanted, values), [known[value] for value in values]
    with ExitStack() as stack:
        if norm.route:  # it keeps its backend, and has its mark for `explain` already
            stack.enter_context(routing.use_backend(norm.route.requested, fallback=True))
            stack.enter_context(routing.explaining(False))
        if _runs_by_shard(norm, wanted):
            results = compute(arrays)
        else:
            like = [
                jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=v.type.sharding) for v in wanted
            ]
            results = sharded_like(like, compute, arrays)
    for constraint in _constraints(norm, used):
        results[0] = constraint.run(results[:1], {})[0]
    return {v: _as_type(array, v.type) for v, array in zip(wanted, results, strict=True)}


def _constraints(norm: Norm, used: Any) -> list[Step]:
    """The sharding constraints inside the norm that its result would have followed."""
    result, read = norm.result, norm.read
    inside = (v for v in read.sums if norm.x.index < v.index < result.index and v not in used)
    alike = (v for v in inside if v.shape == result.shape and read.involves_x(read(v)))
    return [v.step for v in alike if v.step and v.step.is_constraint]


def _runs_by_shard(norm: Norm, wanted: list[Value]) -> bool:
    """Whether no array that an explicit mesh splits needs a reshape, or a sum across devices."""
    x, spec = norm.x, norm.x.type.sharding.spec
    large = {norm.result, *norm.addends, *(norm.skip or ())[:1], x}
    is_alike = all(v.shape == norm.shape and v.type.sharding.spec == spec for v in large)
    is_whole = not any(name for v in norm.operands - large for name in v.type.sharding.spec)
    is_local = not any(spec[axis] for axis in norm.reduced) if is_alike else False
    is_plain = norm.layout == layouts.whole(x.size) and not set(wanted) & norm.shared.keys()
    return is_alike and is_whole and is_local and is_plain and not x.type.sharding.mesh.manual_axes


def _as_type(array: Array, type_: Any) -> Array:
    """With the marks that the original's result had, which a loop's carry must keep."""
    array = vary_along(varying_type(type_), array)
    return as_weak(array) if type_.weak_type else array
