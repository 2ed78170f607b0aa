"""The C++ kernels for the CPU, behind XLA's foreign function interface."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._backends.cpu import library
from jaxnorm._backends.cpu.views import View, find_view, lrn_sizes
from jaxnorm._backends.spec import Shape, Spec, WindowSpec, working_dtype

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_MIXED_DTYPES = {"bfloat16", "float32"}  # the one pair of x and y that is compiled in
_SMALL = 4096  # up to this many values, a kernel wins by being one call where XLA makes several
_ACTIVATIONS = (None, "relu", "silu")
_RESULTS = {
    "forward": ("y", "mean", "var"),
    "backward": ("dx", "dscale", "dbias"),
    "moments": ("mean", "var"),
    "apply": ("y",),
    "sums": ("sum_g", "sum_gh", "dscale", "dbias"),
    "input_grad": ("dx",),
}


def _view(op: str, spec: Spec, shape: Shape) -> View | None:
    return find_view(spec, shape, whole_pass=op in ("forward", "backward"))


def refusal(op: str, spec: Spec | WindowSpec, operands: Mapping[str, Any]) -> str | None:
    x = operands["x"]
    for dtype in [x.dtype, spec.dtype] if isinstance(spec, Spec) else [x.dtype]:
        if dtype.name not in _DTYPES:
            return f"the CPU kernels do not take {dtype}"
    if "mask" in operands:
        return "the CPU kernels take no mask"
    if isinstance(spec, Spec) and _view(op, spec, x.shape) is None:
        return "no CPU kernel has this order of reduced, feature and other axes"
    return library.load().problem


def objection(op: str, spec: Spec | WindowSpec, operands: Mapping[str, Any]) -> str | None:
    x = operands["x"]
    if x.size <= _SMALL:
        return None
    if isinstance(spec, WindowSpec):
        _, channels, inner = lrn_sizes(spec, x.shape)
        run, shortest = channels if inner == 1 else inner, 16
    else:
        view = _view(op, spec, x.shape)
        assert view is not None
        if view.kernel == "channels":
            few = view.sizes[2] * view.sizes[5] <= 2
            return "XLA is faster with only one or two values a channel" if few else None
        run, shortest = view.sizes[-1], 8
    return f"XLA is faster on runs of only {run} values" if run < shortest else None


def _call(
    kernel: str,
    sizes: Shape,
    options: Sequence[float],
    operands: Mapping[str, Array],
    results: Mapping[str, jax.ShapeDtypeStruct],
) -> dict[str, Array]:
    arrays = jax.ffi.ffi_call(library.TARGET, list(results.values()))(
        *operands.values(),
        kernel=kernel,
        names=" ".join([*operands, *results]),
        sizes=np.array(sizes, np.int64),
        options=np.array(options, np.float64),
    )
    return dict(zip(results, arrays, strict=True))


def _parameter(spec: Spec, view: View, x: Array, given: Array | None, default: float) -> Array:
    """One parameter for all problems if they share it, and otherwise one for each."""
    shape, lead = spec.params_shape(x.shape), view.problem_axes
    if given is None or math.prod(given.shape[:lead]) == 1:
        shape = (1,) * lead + shape[lead:]
    if given is None:
        return jnp.full(shape, default, working_dtype(x.dtype))
    return jnp.broadcast_to(given, shape)


def _run_kernel(op: str, spec: Spec, view: View, operands: dict[str, Array]) -> dict[str, Array]:
    x = operands["x"]
    if op != "moments":
        for name, default in (("scale", 1), ("bias", 0)):
            operands[name] = _parameter(spec, view, x, operands.get(name), default)
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    stats = jax.ShapeDtypeStruct(spec.stats_shape(x.shape), working_dtype(x.dtype))
    params = jax.ShapeDtypeStruct(spec.params_shape(x.shape), stats.dtype)
    y = jax.ShapeDtypeStruct(x.shape, spec.dtype)
    types = {"y": y, "dx": like_x, "total": like_x, "dscale": params, "dbias": params}
    names = _RESULTS[op] + (("total",) if "residual" in operands else ())
    options = (spec.epsilon, spec.center, _ACTIVATIONS.index(spec.activation))
    results = {name: types.get(name, stats) for name in names}
    return _call(view.kernel, view.sizes, options, operands, results)


def _run(op: str, spec: Spec, **operands: Array) -> tuple[Array, ...]:
    """Runs a kernel, and leaves to XLA the conversions and residual sums that it lacks."""
    x = operands["x"]
    view = _view(op, spec, x.shape)
    assert view is not None
    compiled_in = x.dtype == spec.dtype or {x.dtype.name, spec.dtype.name} == _MIXED_DTYPES
    total = dtotal = None
    if view.kernel != "rows" or not compiled_in:
        dtotal = operands.pop("dtotal", None)
        if "residual" in operands:
            operands["x"] = total = x + operands.pop("residual")
    inner = spec
    if not compiled_in:
        inner = replace(spec, dtype=working_dtype(x.dtype, spec.dtype))
        operands = {name: array.astype(inner.dtype) for name, array in operands.items()}
    results = _run_kernel(op, inner, view, operands)
    if "y" in results:
        results["y"] = results["y"].astype(spec.dtype)
    if "dx" in results:
        dx = results["dx"]
        results["dx"] = (dx if dtotal is None else dx + dtotal.astype(dx.dtype)).astype(x.dtype)
    return (*results.values(), *([] if total is None else [total]))


forward = partial(_run, "forward")
backward = partial(_run, "backward")
moments = partial(_run, "moments")
apply = partial(_run, "apply")
sums = partial(_run, "sums")
input_grad = partial(_run, "input_grad")


def _run_lrn(result: str, spec: WindowSpec, **operands: Array) -> tuple[Array]:
    x = operands["x"]
    sizes = lrn_sizes(spec, x.shape)
    options = (spec.before, spec.after, spec.k, spec.alpha, spec.beta)
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return (_call("lrn", sizes, options, operands, {result: like_x})[result],)


lrn_forward = partial(_run_lrn, "y")
lrn_backward = partial(_run_lrn, "dx")
