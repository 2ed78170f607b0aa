"""The JAX primitive that stands for one backend operation until the program is lowered.

A bare kernel call cannot be differentiated, batched, partitioned or exported. This primitive
behaves as the XLA backend's function under all of those, and becomes a kernel where it can.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorm._backends import xla
from jaxnorm._backends.spec import Spec, WindowSpec
from jaxnorm._core import routing
from jaxnorm._core.meshes import vary_together
from jaxnorm._core.routing import Route

_SHAREABLE = ("scale", "bias", "mask")  # operands that may keep size 1 on a mapped axis


@dataclass(frozen=True)
class _Task:
    op: str
    route: Route
    spec: Spec | WindowSpec
    names: tuple[str, ...]

    def named(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, operands, strict=True))

    def on(self, backend: str, *operands: Array) -> list[Array]:
        function = getattr(routing.backend_module(backend), self.op)
        return list(function(self.spec, **self.named(operands)))


def run(op: str, route: Route, spec: Spec | WindowSpec, **operands: Array | None) -> list[Array]:
    """The results of the XLA backend's function `op`, from whichever backend is chosen."""
    given = {name: value for name, value in operands.items() if value is not None}
    if route.requested == "autodiff":
        route.report("autodiff", "requested")
        return list(getattr(xla, op)(spec, **given))
    if route.requested in ("cpu", "gpu") and _has_values(given["x"]):
        reason = routing.backend_module(route.requested).refusal(op, spec, given)
        if reason:
            raise route.refuse(reason)
    task = _Task(op, route, spec, tuple(given))
    return _primitive.bind(*vary_together(list(given.values())), task=task)


def _has_values(x: Array) -> bool:
    """False for empty and symbolic shapes, which never reach a kernel."""
    return all(isinstance(n, int) and n > 0 for n in x.shape)


@partial(jax.jit, static_argnames="task")
def _compiled(*operands: Array, task: _Task) -> list[Array]:
    return _primitive.bind(*operands, task=task)


def _evaluate(*operands: Array, task: _Task) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, task=task)


def _result_types(*operands: Any, task: _Task) -> Any:
    return jax.make_jaxpr(partial(task.on, "xla"))(*operands).out_avals


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, task: _Task) -> Any:
    """For derivatives above the first, and for statistics shared along a `vmap`'s axis."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def function(*values: Array) -> list[Array]:
        moved = dict(zip(moving, values, strict=True))
        return task.on("xla", *(moved.get(i, primal) for i, primal in enumerate(primals)))

    task.route.report("xla", "this derivative is taken of the XLA formulas")
    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, task: _Task) -> Any:
    """Makes the mapped axis one more axis of the problem, so that kernels still apply."""
    stacked = jax.vmap(lambda *values: values, in_axes=tuple(axes))(*operands)
    inputs = [
        operand[None] if axis is None and name in _SHAREABLE else stack
        for name, operand, axis, stack in zip(task.names, operands, axes, stacked, strict=True)
    ]
    results = _primitive.bind(*inputs, task=replace(task, spec=task.spec.mapped()))
    return results, [0] * len(results)


def _obstacle(context: mlir.LoweringRuleContext) -> str | None:
    """Why this program can hold no kernel. The only reader of these undocumented attributes."""
    module = context.module_context
    if module.lowering_parameters.for_export:
        return "an exported program must run without jaxnorm"
    axes = module.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        split = any(n > 1 for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        split = getattr(axes, "num_devices", 1) > 1
    return "XLA partitions this program, and would gather a kernel's input" if split else None


def _lower(context: mlir.LoweringRuleContext, *operands: Any, task: _Task) -> Any:
    if obstacle := _obstacle(context):
        backend, reason = "xla", obstacle
    else:
        platform = (context.platforms or context.module_context.platforms)[0]
        types = task.named(context.avals_in)
        backend, reason = routing.choose(task.route, platform, task.op, task.spec, types)
    task.route.report(backend, reason)
    return mlir.lower_fun(partial(task.on, backend), multiple_results=True)(context, *operands)


_primitive = Primitive("jaxnorm")
_primitive.multiple_results = True
_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(_result_types)
ad.primitive_jvps[_primitive] = _jvp
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)
