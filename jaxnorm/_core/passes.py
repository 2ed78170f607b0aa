"""Each layer's forward and backward pass, in terms of the backends' operations.

Of the arrays as large as `x`, only `x` is saved, and a `skip` that an activation follows.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends import operations as ops
from jaxnorm._backends.spec import Arrays, Spec, WindowSpec, working_dtype
from jaxnorm._backends.xla import epsilon_rules, local_response
from jaxnorm._backends.xla.normalize import inverse_deviation
from jaxnorm._backends.xla.statistics import count
from jaxnorm._backends.xla.values import clean_padding, widen
from jaxnorm._core import derivatives
from jaxnorm._core.collectives import Sync, merge_moments, merge_sums
from jaxnorm._core.meshes import vary_together
from jaxnorm._core.moments import Moments
from jaxnorm._core.primitive import run
from jaxnorm._core.routing import Route

# (moments, epsilon, inputs) -> constants r and d, which turn h into h * r + d.
Correction = Callable[[Moments, float, Arrays], tuple[Array, Array]]

_GRADIENT_OF = {"x": "dx", "residual": "dx", "scale": "dscale", "bias": "dbias", "skip": "dskip"}
# Where `x` is already a total, the forward pass starts from its addends all the same: XLA can then
# write the total and sum it in one pass. The gradient goes to `x` alone.
_ADDENDS = {"first_addend": "x", "second_addend": "residual"}


@dataclass(frozen=True)
class Plan:
    """A normalization by mean and variance.

    Its inputs are the operands of `FORWARD`, and those of the `correction`. Its outputs are the
    results, with the statistics of all shards together, and perhaps their `size`.
    """

    route: Route
    spec: Spec
    sync: Sync | None = None
    correction: Correction | None = None

    @property
    def is_fused(self) -> bool:
        """Whether nothing comes between the statistics and their use."""
        return self.sync is None and self.correction is None

    def _run(self, op: ops.Operation, arrays: Arrays, results: Collection[str]) -> Arrays:
        operands = {name: arrays[name] for name in op.operands if name in arrays}
        return run(op, self.route, self.spec, operands, [r for r in op.results if r in results])

    def forward(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        if not self.is_fused:
            return self._forward_in_halves(inputs)
        addends = {role: inputs[name] for name, role in _ADDENDS.items() if name in inputs}
        outputs = self._run(ops.FORWARD, inputs | addends, _forward_results(inputs))
        return outputs, self.point(inputs, outputs)

    def _measure(self, x: Array, mask: Array | None) -> tuple[Moments, Moments]:
        """The moments of all shards together, and those among them that normalize this one."""
        local = self._run(
            ops.MOMENTS, {"x": x} if mask is None else {"x": x, "mask": mask}, ("mean", "var")
        )
        moments = Moments(count(self.spec, x, mask), **local)
        return (moments, moments) if self.sync is None else merge_moments(self.sync, moments)

    def _corrected(self, moments: Moments, inputs: Arrays) -> Arrays:
        """The parameters that apply renorm's correction too, and its `r` and `d`."""
        if self.correction is None:
            return {}
        r, d = lax.stop_gradient(self.correction(moments, self.spec.epsilon, inputs))
        scale, bias = inputs["scale"], inputs["bias"]
        return {"scale": scale * r, "bias": bias + scale * d, "r": r, "d": d}

    def _forward_in_halves(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        whole, own = self._measure(inputs["x"], inputs.get("mask"))
        changed = own._asdict() | self._corrected(own, inputs)
        outputs = whole._asdict() | self._run(ops.APPLY, inputs | changed, ("y",))
        return outputs, self.point(inputs, outputs) | changed

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        known = {f"d{name}": array for name, array in cotangents.items()}
        if "dy" not in known:
            grads = {"dx": known["dtotal"]} if "dtotal" in known else {}
        else:
            grads = self._gradients(saved | known, {_GRADIENT_OF[name] for name in wanted})
        return {name: grads[_GRADIENT_OF[name]] for name in wanted if _GRADIENT_OF[name] in grads}

    def _gradients(self, arrays: Arrays, results: set[str]) -> Arrays:
        grads = {}
        if self.spec.activation is None:
            grads["dskip"], results = arrays["dy"], results - {"dskip"}
        if self.correction is not None and "dscale" in results:
            results = results | {"dbias"}
        if self.sync is not None and "dx" in results:
            grads |= self._run(ops.SUMS, arrays, results | {"sum_g", "sum_gh"})
            sums = merge_sums(self.sync, grads["sum_g"], grads["sum_gh"])
            mean_g, mean_gh = (total / jnp.maximum(arrays["size"], 1) for total in sums)
            means = {"mean_g": mean_g, "mean_gh": mean_gh}
            grads |= self._run(ops.INPUT_GRAD, arrays | means, ("dx",))
        elif results:
            if "dx" not in results:
                arrays = {name: array for name, array in arrays.items() if name != "dtotal"}
            grads |= self._run(ops.BACKWARD, arrays, results)
        if self.correction is not None and "dscale" in results:
            grads["dscale"] = grads["dscale"] * arrays["r"] + grads["dbias"] * arrays["d"]
        return grads

    def formulas(self, inputs: Arrays) -> Arrays:
        """The statistics are taken twice: first as constants, to bring `x` to a deviation of 1.

        Otherwise JAX's derivative would hold `rstd ** 3`, which underflows long before it matters.
        """
        spec, mask, total = replace(self.spec, plain=True), inputs.get("mask"), _total(inputs)
        plan = replace(self, route=replace(self.route, requested="autodiff"), spec=spec)
        x = widen(clean_padding(total, mask), working_dtype(total.dtype, spec.dtype))
        if "var" in inputs and self.is_fused:  # the forward pass has left them
            whole = own = Moments(count(spec, x, mask), inputs["mean"], inputs["var"])
        else:
            whole, own = plan._measure(lax.stop_gradient(x), mask)
        size, mean, var = lax.stop_gradient(own)
        unit = jnp.where(size > 0, lax.stop_gradient(inverse_deviation(spec, var, var)), 1)
        x = (x - mean) * unit.astype(x.dtype)
        plan = replace(plan, spec=replace(spec, epsilon=epsilon_rules.rescaled(spec, unit)))
        operands = inputs | self._corrected(own, inputs) | plan._measure(x, mask)[1]._asdict()
        operands = {name: array for name, array in operands.items() if name != "mask"} | {"x": x}
        return whole._asdict() | plan._run(ops.APPLY, operands, ("y",)) | {"total": total}

    def point(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        unneeded = {"residual", *_ADDENDS} | (set() if self.spec.activation else {"skip"})
        point = {name: array for name, array in inputs.items() if name not in unneeded}
        x = outputs.get("total", inputs["x"])
        return point | {"x": x, "mean": outputs["mean"], "var": outputs["var"]}


def _total(inputs: Arrays) -> Array:
    x = inputs["x"]
    return x + widen(inputs["residual"], x.dtype) if "residual" in inputs else x


def _forward_results(inputs: Arrays) -> list[str]:
    return ["y", "mean", "var", "total"] if "residual" in inputs else ["y", "mean", "var"]


def _fused_jvp(route: Route, spec: Spec, inputs: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    return derivatives.jvp(Plan(route, spec), inputs, tangents)


def normalize(plan: Plan, inputs: Arrays) -> tuple[Array, Array | None, Moments]:
    """`y`, `x + residual` if there is a residual, and the moments, which carry no gradient.

    Among the inputs, a traced `epsilon` overrides the plan's. That needs the autodiff route.
    """
    inputs, sync, mask = dict(inputs), plan.sync, inputs.get("mask")
    if "epsilon" in inputs:
        plan = replace(plan, spec=replace(plan.spec, epsilon=inputs.pop("epsilon")))  # type: ignore[arg-type]
    if plan.route.requested == "autodiff":
        outputs = plan.formulas(inputs)
    elif plan.is_fused and plan.route.wants_kernels:
        results = _forward_results(inputs)
        outputs = run(ops.FORWARD, plan.route, plan.spec, inputs, results, _fused_jvp)
    else:
        # The total stays outside. Under vmap a `custom_jvp` needs each output to be mapped if its
        # tangent is, and a mapped scale maps all tangents of a `LinearMap`, but not the total.
        total = _total(inputs)
        summed = {name: array for name, array in inputs.items() if name != "residual"}
        if "residual" in inputs:
            summed |= {name: inputs[role] for name, role in _ADDENDS.items()}
        # Where shards get different statistics, even a replicated x has a gradient that varies.
        index = lax.axis_index(sync.axis_name) if sync and not sync.is_uniform else None
        summed, _ = vary_together((summed | {"x": total}, index))
        outputs = derivatives.differentiable(plan, summed) | {"total": total}
    size = outputs["size"] if "size" in outputs else count(plan.spec, inputs["x"], mask)
    moments = lax.stop_gradient(Moments(size, outputs["mean"], outputs["var"]))
    return outputs["y"], outputs["total"] if "residual" in inputs else None, moments


@dataclass(frozen=True)
class WindowPlan:
    """A local response normalization."""

    route: Route
    spec: WindowSpec

    def forward(self, inputs: Arrays) -> tuple[Arrays, Arrays]:
        return run(ops.LRN_FORWARD, self.route, self.spec, inputs, ["y"]), inputs

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        if "y" not in cotangents:
            return {}
        operands = saved | {"dy": cotangents["y"]}
        return {"x": run(ops.LRN_BACKWARD, self.route, self.spec, operands, ["dx"])["dx"]}

    def formulas(self, inputs: Arrays) -> Arrays:
        return local_response.differentiable(self.spec, inputs["x"])

    def point(self, inputs: Arrays, outputs: Arrays) -> Arrays:
        return inputs


def normalize_locally(plan: WindowPlan, x: Array) -> Array:
    """Normalizes each value of `x` by its neighbours."""
    if plan.route.requested == "autodiff":
        return plan.formulas({"x": x})["y"]
    return derivatives.differentiable(plan, {"x": x})["y"]
