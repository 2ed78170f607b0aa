"""The forward and backward passes, joined by `jax.custom_vjp`.

Of the arrays as large as `x`, only `x` is saved. The saved moments stay differentiable: behind
`stop_gradient`, first derivatives would still be right and second ones wrong.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends import xla
from jaxnorm._backends.spec import Spec, WindowSpec
from jaxnorm._core.collectives import Sync, merge_moments, merge_sums
from jaxnorm._core.meshes import vary_together
from jaxnorm._core.moments import Moments
from jaxnorm._core.operands import clean_overflow, clean_padding
from jaxnorm._core.primitive import run
from jaxnorm._core.routing import Route

# (moments, epsilon, Inputs.targets) -> constants r and d, which turn h into h * r + d.
Correction = Callable[[Moments, float, Any], tuple[Array, Array]]


@dataclass(frozen=True)
class Plan:
    """All that is static about a call."""

    route: Route
    spec: Spec
    sync: Sync | None = None
    correction: Correction | None = None


class Inputs(NamedTuple):
    """Arrays as a `Spec` describes them. A residual needs a plan with no sync or correction."""

    x: Array
    scale: Array | None = None
    bias: Array | None = None
    mask: Array | None = None
    residual: Array | None = None
    targets: Any = None


class Outputs(NamedTuple):
    y: Array
    total: Array | None  # x + residual
    moments: Moments  # of all shards together; they carry no gradient


def _forward(plan: Plan, inputs: Inputs) -> tuple[Outputs, Any]:
    x, scale, bias, mask, residual, targets = inputs
    do = partial(run, route=plan.route, spec=plan.spec)
    size = xla.count(plan.spec, x, mask)
    total = correction = None
    if plan.sync is None and plan.correction is None:
        y, mean, var, *rest = do(
            "forward", x=x, residual=residual, scale=scale, bias=bias, mask=mask
        )
        whole = own = Moments(size, mean, var)
        if rest:
            x = total = rest[0]
    else:
        whole = own = Moments(size, *do("moments", x=x, mask=mask))
        if plan.sync is not None:
            whole, own = merge_moments(plan.sync, own)
        if plan.correction is not None:
            assert scale is not None and bias is not None
            correction = r, d = lax.stop_gradient(plan.correction(own, plan.spec.epsilon, targets))
            scale, bias = scale * r, bias + scale * d
        (y,) = do("apply", x=x, mean=own.mean, var=own.var, scale=scale, bias=bias)
    return Outputs(y, total, whole), (x, scale, bias, mask, own, correction)


def _backward(plan: Plan, saved: Any, cotangents: Outputs) -> tuple[Inputs]:
    x, scale, bias, mask, (size, mean, var), correction = saved
    dy, dtotal, _ = cotangents
    do = partial(run, route=plan.route, spec=plan.spec, x=x, dy=dy, mean=mean, var=var)
    if plan.sync is None:
        dx, dscale, dbias = do("backward", scale=scale, bias=bias, mask=mask, dtotal=dtotal)
    else:
        *local, dscale, dbias = do("sums", scale=scale, bias=bias)
        mean_g, mean_gh = (s / jnp.maximum(size, 1) for s in merge_sums(plan.sync, *local))
        (dx,) = do("input_grad", mean_g=mean_g, mean_gh=mean_gh, scale=scale, bias=bias, mask=mask)
    if correction is not None:
        r, d = correction
        dscale = dscale * r + dbias * d
    grads = Inputs(
        x=dx,
        scale=None if scale is None else dscale,
        bias=None if bias is None else dbias,
        residual=None if dtotal is None else dx,
    )
    return (grads,)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _normalize(plan: Plan, inputs: Inputs) -> Outputs:
    return _forward(plan, inputs)[0]


_normalize.defvjp(_forward, _backward)


def normalize(plan: Plan, inputs: Inputs) -> Outputs:
    """Normalizes `x` by its own mean and variance."""
    if jnp.iscomplexobj(inputs.x):  # the hand-derived gradient is for real numbers
        plan = replace(plan, route=replace(plan.route, requested="autodiff"))
    inputs, sync = inputs._replace(x=clean_padding(inputs.x, inputs.mask)), plan.sync
    # JAX may trace a custom_vjp's passes after vmap has returned, when its axis has no name.
    if plan.route.requested == "autodiff" or (sync and not sync.spans_devices()):
        y, total, moments = _forward(plan, inputs)[0]
    else:
        # Where shards get different statistics, even a replicated x has a gradient that varies.
        index = lax.axis_index(sync.axis_name) if sync and not sync.is_uniform else None
        y, total, moments = _normalize(plan, vary_together((inputs, index))[0])
    return Outputs(clean_overflow(y, inputs.mask), total, lax.stop_gradient(moments))


def _lrn_forward(route: Route, spec: WindowSpec, x: Array) -> tuple[Array, Array]:
    return run("lrn_forward", route, spec, x=x)[0], x


def _lrn_backward(route: Route, spec: WindowSpec, x: Array, dy: Array) -> tuple[Array]:
    return (run("lrn_backward", route, spec, x=x, dy=dy)[0],)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _lrn(route: Route, spec: WindowSpec, x: Array) -> Array:
    return _lrn_forward(route, spec, x)[0]


_lrn.defvjp(_lrn_forward, _lrn_backward)


def normalize_locally(route: Route, spec: WindowSpec, x: Array) -> Array:
    """Normalizes each value of `x` by its neighbours."""
    if route.requested == "autodiff":
        return _lrn_forward(route, spec, x)[0]
    return _lrn(route, spec, x)
