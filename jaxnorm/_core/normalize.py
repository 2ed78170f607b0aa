"""Runs a `Plan`, on the route to its derivative that suits it."""

from dataclasses import replace

from jax import Array, lax

from jaxnorm._backends import operations as ops
from jaxnorm._backends.spec import Arrays, Spec, promoted
from jaxnorm._backends.xla.statistics import find_pilot
from jaxnorm._backends.xla.values import clean_overflow
from jaxnorm._core import derivatives
from jaxnorm._core.meshes import vary_together
from jaxnorm._core.plan import RENORM_INPUTS, Plan, forward_results, total_of
from jaxnorm._core.primitive import run
from jaxnorm._core.routing import Route
from jaxnorm._core.vmap_axes import wait_for_vmap


def normalize(plan: Plan, inputs: Arrays) -> Arrays:
    """A plan's outputs, which every transform can differentiate.

    Among the inputs, a traced `epsilon` overrides the plan's. That needs the autodiff route.
    """
    inputs, spec = dict(inputs), plan.spec
    if "epsilon" in inputs:
        spec = replace(spec, epsilon=inputs.pop("epsilon"))  # type: ignore[arg-type]
    if undeclared := inputs.keys() - {*ops.OPERANDS, *RENORM_INPUTS}:
        raise TypeError(f"operations.py does not declare the operands {sorted(undeclared)}")
    if "skip" in inputs:  # a backend takes it in the dtype of y, so a wider one widens y
        spec = replace(spec, dtype=promoted(spec.dtype, inputs["skip"].dtype))
        inputs["skip"] = inputs["skip"].astype(spec.dtype)
    outputs = _differentiable(replace(plan, spec=spec), inputs)
    y = outputs["y"].astype(plan.spec.dtype)
    return outputs | {"y": clean_overflow(y, inputs.get("mask"), inputs["x"].dtype, spec.dtype)}


def _differentiable(plan: Plan, inputs: Arrays) -> Arrays:
    # Some tools and calls can have no custom rule. `plan_call` gives the reasons.
    if plan.route.requested == "autodiff":
        return plan.formulas(inputs)
    # Every other call has the rule `derivatives.jvp`. A primitive carries it where one kernel may
    # do the whole pass: `vmap` can then reshape the work first, and a shared scale keeps one
    # gradient. Otherwise a `custom_jvp` does, so that a gradient under "xla" is plain JAX.
    if plan.is_fused and plan.route.wants_kernels:
        call = ops.Call(ops.FORWARD, plan.spec, inputs, forward_results(inputs))
        return run(plan.route, call, _fused_jvp)
    total, inputs = _add_first(plan, inputs)
    if plan.sync and plan.sync.vmap_axes():
        return wait_for_vmap(plan, inputs, _differentiable) | {"total": total}
    # Where shards get different statistics, even a replicated x has a gradient that varies.
    index = lax.axis_index(plan.sync.axis_name) if plan.sync and not plan.sync.is_uniform else None
    inputs, _ = vary_together((inputs, index))
    return derivatives.differentiable(plan, inputs) | {"total": total}


def _fused_jvp(route: Route, spec: Spec, inputs: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    return derivatives.jvp(Plan(route, spec), inputs, tangents)


def _add_first(plan: Plan, inputs: Arrays) -> tuple[Array, Arrays]:
    """The total, and the inputs of a layer that is given the total.

    A `custom_jvp` cannot return the total. Under `vmap` each of its outputs must be mapped if its
    tangent is, and a mapped scale maps all tangents of a `LinearMap`, but not the total.
    """
    total, inputs = total_of(inputs), dict(inputs)
    residual = inputs.pop("residual", None)
    if residual is not None and plan.is_fused and plan.spec.center:
        inputs["pilot"] = find_pilot(plan.spec, inputs["x"], residual, inputs.get("mask"))
    return total, inputs | {"x": total}
