"""The JAX primitive that stands for one backend operation until the program is lowered.

A bare kernel call cannot be differentiated, batched, partitioned or exported. This primitive
behaves as the operation's reference function under all of those, and becomes a kernel where it can.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxnorm._backends.operations import MASK, PARAMETER, STATISTIC, Call, Operation
from jaxnorm._backends.spec import Arrays, Spec, WindowSpec
from jaxnorm._core.meshes import vary_together
from jaxnorm._core.routing import Choice, Program, Route, choose

# (route, spec, operands, their tangents if not zero) -> the same for the results
Derivative = Callable[[Route, Any, Arrays, Arrays], tuple[Arrays, Arrays]]

# `explain` puts a dict here, and lowering fills in the choice for each task and operand types.
choices: ContextVar[dict[Any, Choice] | None] = ContextVar("choices", default=None)


@dataclass(frozen=True)
class Task:
    """A `Call` without the operands' types, which transforms change."""

    op: Operation
    route: Route
    spec: Spec | WindowSpec
    operands: tuple[str, ...]
    results: tuple[str, ...]
    derivative: Derivative | None

    def named(self, operands: Iterable[Any]) -> dict[str, Any]:
        return dict(zip(self.operands, operands, strict=True))

    def call(self, operands: Iterable[Any]) -> Call:
        return Call(self.op, self.spec, self.named(operands), self.results)

    def listed(self, results: Mapping[str, Any]) -> list[Any]:
        return [results[name] for name in self.results]

    def reference(self, operands: Arrays) -> list[Array]:
        return self.listed(self.op.reference(self.spec, **operands))


def run(
    op: Operation,
    route: Route,
    spec: Spec | WindowSpec,
    operands: Arrays,
    results: Iterable[str],
    derivative: Derivative | None = None,
) -> Arrays:
    """The named results of `op`, from whichever backend is chosen.

    Without a `derivative`, JAX differentiates the reference function. With one, `vmap` gets to
    reshape the work before it is differentiated, so a shared parameter keeps one gradient.
    """
    call = Call(op, spec, operands, tuple(results))
    if not route.wants_kernels:
        return call.reference(operands)
    if route.insists and not route.mapped:
        choose(route, call, None)
    task = Task(op, route, spec, tuple(operands), call.results, derivative)
    arrays = operation_p.bind(*vary_together(list(operands.values())), task=task)
    # checkify cannot look inside a primitive, but it looks for NaN in a product. XLA removes it.
    return {
        name: array if op.results[name] is STATISTIC else array * 1
        for name, array in zip(call.results, arrays, strict=True)
    }


def _result_types(*operands: Any, task: Task) -> list[Any]:
    call = task.call(operands)
    x = call.x

    def like_x(result: jax.ShapeDtypeStruct) -> Any:
        axes = zip(x.sharding.spec, x.shape, result.shape, strict=True)
        spec = jax.P(*(split if size == n else None for split, n, size in axes))
        sharding = x.sharding.update(spec=spec)
        return x.update(shape=result.shape, dtype=result.dtype, weak_type=False, sharding=sharding)

    return [like_x(call.result_type(name)) for name in task.results]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, task: Task) -> Any:
    operands = task.named(primals)
    moving = {name: t for name, t in task.named(tangents).items() if not isinstance(t, ad.Zero)}
    if task.derivative is None:
        start = {name: operands[name] for name in moving}
        return jax.jvp(lambda moved: task.reference(operands | moved), [start], [moving])
    results, moved = task.derivative(task.route, task.spec, operands, moving)
    zeros = {name: ad.Zero(jax.typeof(value).to_tangent_aval()) for name, value in results.items()}
    return task.listed(results), task.listed(zeros | moved)


def _transpose(cotangents: Sequence[Any], *arrays: Any, task: Task) -> list[Array | None]:
    """A gradient is linear in its cotangents, and linear solvers transpose it again."""
    operands = task.named(arrays)
    zeros = {
        name: ad.zeros_like_aval(operand.aval)
        for name, operand in operands.items()
        if ad.is_undefined_primal(operand)
    }
    _, pullback = jax.vjp(lambda linear: task.reference(operands | linear), zeros)
    (grads,) = pullback(list(cotangents))
    return [grads.get(name) for name in task.operands]


def _batch(mapped: Any, arrays: Sequence[Array], axes: Sequence[int | None], *, task: Task) -> Any:
    """Makes the mapped axis one more axis of the problem, so that kernels still apply."""
    if all(axis is None for axis in axes):
        return operation_p.bind(*arrays, task=task), [None] * len(task.results)
    roles = [task.op.operands[name] for name in task.operands]
    stacks = [
        array[None]
        if axis is None and role in (PARAMETER, MASK)
        else batching.bdim_at_front(array, axis, mapped.size, mapped.explicit_mesh_axis)
        for array, axis, role in zip(arrays, axes, roles, strict=True)
    ]
    apart = [role for role, axis in zip(roles, axes, strict=True) if axis is not None]
    apart += [task.op.results[name] for name in task.results]
    # The kernels want all axes that count problems to come first.
    is_stack = isinstance(task.spec, Spec) and task.spec.is_stack(task.call(stacks).x.shape[1:])
    spec = task.spec.mapped(shared=PARAMETER not in apart and not is_stack)
    task = replace(task, spec=spec, route=replace(task.route, mapped=True))
    return operation_p.bind(*stacks, task=task), [0] * len(task.results)


def _program(context: mlir.LoweringRuleContext) -> Program:
    """The only reader of these undocumented attributes."""
    module = context.module_context
    platform = (context.platforms or module.platforms)[0]
    if module.lowering_parameters.for_export:
        return Program(platform, "an exported program must run without jaxnorm")
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        split = any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        split = getattr(axes, "num_devices", 1) > 1
    obstacle = "XLA partitions this program, and would gather a kernel's input"
    return Program(platform, obstacle if split else None)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, task: Task) -> Any:
    choice = choose(task.route, task.call(context.avals_in), _program(context))
    if (record := choices.get()) is not None:
        record[task, *context.avals_in] = choice

    def function(*arrays: Array) -> list[Array]:
        return task.listed(choice.run(task.named(arrays)))

    return mlir.lower_fun(function, multiple_results=True)(context, *operands)


operation_p = Primitive("jaxnorm")
operation_p.multiple_results = True
operation_p.def_impl(partial(xla.apply_primitive, operation_p))
operation_p.def_abstract_eval(_result_types)
ad.primitive_jvps[operation_p] = _jvp
ad.primitive_transposes[operation_p] = _transpose
batching.fancy_primitive_batchers[operation_p] = _batch
mlir.register_lowering(operation_p, _lower)
