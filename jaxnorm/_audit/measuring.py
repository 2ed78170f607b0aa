"""Measures each norm's error on its real inputs, against its own equations in float64."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Var

from jaxnorm._audit import running
from jaxnorm._audit.findings import Mistake
from jaxnorm._audit.norms import Suspect
from jaxnorm._fuse import equations
from jaxnorm._fuse.arguments import TracedCall
from jaxnorm._fuse.checker import Checker, Results
from jaxnorm._fuse.patch import Patch, Region
from jaxnorm._fuse.report import is_our_layer
from jaxnorm._fuse.survey import Survey

# By the bits of the mantissa, the error that is far beyond rounding. It is 16 roundings in half
# precision. In the others it leaves room for long sums, and for a mean that is rounded itself.
_TOLERANCES = {7: 2**-3, 10: 2**-6, 23: 1e-3, 52: 1e-9}


class Measurement(NamedTuple):
    error: float
    fused_error: float | None
    tolerance: float


def measure(
    call: TracedCall, found: Survey, norms: Sequence[Suspect]
) -> dict[Suspect, Measurement]:
    """The worst of each norm that ran, over the steps of its loops."""
    regions = [(norm, region) for norm in norms if (region := _region(norm))]
    taps = [
        running.Tap(norm.around, region.region[-1], Checker(region, {}).inputs)
        for norm, region in regions
    ]
    checkers: dict[Region, Checker] = {}
    worst: dict[Suspect, Measurement] = {}

    def receive(index: int, shards: Mapping[Hashable, int], arrays: list[Any]) -> None:
        norm, region = regions[index]
        checker = checkers.setdefault(region, Checker(region, shards, jax.jit))
        error, fused_error = _errors(checker, arrays, norm.row.status == "fused")
        if before := worst.get(norm):
            error = max(error, before.error)
            fused_error = None if fused_error is None else max(fused_error, before.fused_error or 0)
        worst[norm] = Measurement(error, fused_error, _tolerance(region))

    running.run(call.jaxpr, found, taps, receive, (), call.arrays)
    return worst


def inaccuracy(norm: Suspect, measured: Measurement) -> Mistake | None:
    error, fused_error, tolerance = measured
    if error <= tolerance:
        return None
    problem = f"has a relative error of {error:.1e}"
    if np.isinf(error):
        problem = "is not finite, where the formula is"
    fix = "Take the statistics in float32, and keep the input's mean near its deviation."
    if norm.anatomy and norm.anatomy.difference:
        fix = (
            "E[x²] - mean² cancels where the mean is large beside the deviation. Subtract the mean "
            "before squaring, which in Flax is use_fast_variance=False."
        )
    message = f"On this data, the result or its gradient {problem}. {fix}"
    return Mistake(norm.step, message, fused_error is not None and fused_error <= tolerance)


def _region(norm: Suspect) -> Region | None:
    """That of a kept norm ends where the root divides. Our own layers have no other equations."""
    if is_our_layer(norm.site):
        return None
    if isinstance(norm.site, Patch):
        return norm.site
    parts, flow = norm.anatomy, norm.origins.flow
    if not parts or not parts.to_result:
        return None
    result = parts.to_result[-1]
    starts = {parts.x.original, *flow.twins[parts.x.original]}
    between = (flow.downstream(starts) - starts) & flow.upstream([result])
    steps = sorted({value.step for value in between if value.step}, key=lambda step: step.index)
    if not all(flow.around.get(step) == norm.around and step.kind != "norm" for step in steps):
        return None
    pairs = (pair for s in steps for pair in zip(s.equation.invars, s.operands, strict=True))
    read = [(atom, value) for atom, value in pairs if isinstance(atom, Var)]
    return Region(
        region=tuple(step.equation for step in steps),
        outputs=(result.atom,),
        numbers={atom: value.number for atom, value in read if value.number is not None},
        masks=frozenset(atom for atom, value in read if value.is_mask),
        twins={},
    )


def _tolerance(region: Region) -> float:
    dtypes = (equations.type_of(v).dtype for equation in region.region for v in equation.outvars)
    bits = min(jnp.finfo(dtype).nmant for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating))
    return _TOLERANCES.get(bits, np.inf)


def _errors(checker: Checker, arrays: list[Any], is_fused: bool) -> tuple[float, float | None]:
    """As written and as fused. The float64 copies live only as long as this call."""
    given = zip(arrays, checker.inputs, strict=True)
    arrays = [np.asarray(array, equations.type_of(variable).dtype) for array, variable in given]
    types, lead = list(map(equations.type_of, checker.patch.outputs)), checker.shards.values()
    cotangents = [np.zeros((*lead, *type_.shape), type_.dtype) for type_ in types]
    cotangents[0][...] = np.random.default_rng(0).standard_normal(cotangents[0].shape, np.float32)
    versions = [checker.written, checker.fused] if is_fused else [checker.written]

    def run_all() -> tuple[Results, list[Results]]:
        with jax.default_device(jax.devices("cpu")[0]):
            exact = checker.exact(arrays, cotangents)
        return exact, [version(arrays, cotangents) for version in versions]

    exact, results = run_all()
    if isinstance(checker.patch, Patch) and checker.patch.replacement.activation == "relu":
        # Rounding can move a value across the kink, where the gradient jumps.
        for result in results:
            cotangents[0][(result.values[0] == 0) != (exact.values[0] == 0)] = 0
        del exact, results
        exact, results = run_all()
    moving = [arrays[i] for i in checker.differentiable()]
    errors = [_error(result, exact, moving) for result in results]
    return errors[0], errors[1] if is_fused else None


def _error(got: Results, exact: Results, inputs: list[np.ndarray]) -> float:
    y = exact.values[0]
    errors = [_relative(got.values[0], y, floor=0)]
    for x, ours, want in zip(inputs, got.gradients, exact.gradients, strict=True):
        # The gradient of a norm of two values nearly vanishes, so its usual size counts instead.
        floor = _largest(y) / (_largest(x) or np.inf) if x.size == y.size else 0
        errors.append(_relative(ours, want, floor))
    return max(errors)


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _relative(got: np.ndarray, want: np.ndarray, floor: float) -> float:
    """To the largest entry, and only where the formula itself is finite."""
    is_defined = np.isfinite(want)
    got, want = got[is_defined].astype(np.float64), want[is_defined]
    if not np.isfinite(got).all():
        return np.inf
    return _largest(got - want) / (max(_largest(want), floor) or np.inf)
