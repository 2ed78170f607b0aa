"""What layer, RMS, group and instance norm share, once their axes are known.

The order is: residual, normalize, parameters, modulation, skip, activation. What only shapes the
parameters, or composes other steps, is done here once for all backends.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Arrays, Axes, Spec, working_dtype
from jaxnorm._backends.xla.activations import RULES
from jaxnorm._backends.xla.values import clean_overflow, widen
from jaxnorm._core.checks import Checker
from jaxnorm._core.meshes import on_each_shard, sharded_like, splits_only
from jaxnorm._core.options import check_constant, check_flag
from jaxnorm._core.passes import Plan, normalize
from jaxnorm._functional.common import Options, prepare, promoted, with_room_for_skip
from jaxnorm._functional.shapes import split_axis, spread

Modulation = tuple[ArrayLike | None, ArrayLike | None]


@dataclass(frozen=True)
class Affine:
    """The parameters and how they apply, not yet checked."""

    scale: ArrayLike | None
    bias: ArrayLike | None
    scale_offset: float = 0.0
    cast_before_scale: bool = False
    modulation: Modulation | None = None


@dataclass(frozen=True)
class Layout:
    """Checked axes. With `groups`, the one feature axis is cut into that many."""

    features: Axes
    reduced: Axes
    center: bool = True
    groups: int | None = None


class Result(NamedTuple):
    y: Array
    total: Array | None  # x + residual


@dataclass(frozen=True)
class _Form:
    """All that is static about a call."""

    plan: Plan
    groups: int | None
    scale_offset: float
    cast_before_scale: bool


def normalize_stateless(
    check: Checker,
    layout: Layout,
    affine: Affine,
    options: Options,
    residual: ArrayLike | None = None,
) -> Result:
    plan, arrays = prepare(check, options, layout.features, layout.reduced, center=layout.center)
    if residual is not None:
        arrays["residual"] = check.like_x("residual", residual)
    form = _Form(
        plan,
        layout.groups,
        check_constant(check.layer, "scale_offset", affine.scale_offset, low=-math.inf),
        check_flag(check.layer, "cast_before_scale", affine.cast_before_scale),
    )
    parameters = _checked_parameters(check, affine, layout)
    like = Result(check.x, None if residual is None else check.x)
    unreduced = set(range(check.x.ndim)) - set(layout.reduced)
    with jax.named_scope(check.layer):
        if plan.route.wants_kernels and splits_only(check.x, unreduced):
            return _compute_by_shard(form, arrays, parameters)
        return sharded_like(like, partial(_compute, form), arrays, parameters)


def check_modulation(layer: str, modulation: Any) -> Modulation:
    if modulation is None:
        return None, None
    if not isinstance(modulation, tuple | list) or len(modulation) != 2:
        raise TypeError(f"{layer}: modulation must be a pair (scale, shift), of arrays or None.")
    return modulation[0], modulation[1]


def _checked_parameters(check: Checker, affine: Affine, layout: Layout) -> Arrays:
    stretch, shift = check_modulation(check.layer, affine.modulation)
    given = {
        "scale": ("scale", affine.scale),
        "bias": ("bias", affine.bias),
        "stretch": ("modulation's scale", stretch),
        "shift": ("modulation's shift", shift),
    }
    given = {key: (name, value) for key, (name, value) in given.items() if value is not None}
    channels = check.x.shape[layout.features[0]] if layout.groups else None
    for name, value in given.values():
        if layout.groups != channels and check.array(name, value).shape == (layout.groups,):
            raise check.error(
                f"{name} has one value for each of {layout.groups} groups, but needs one for each "
                f"of {channels} channels. Repeat each value for its group, with jnp.repeat."
            )
    return {key: check.parameter(*named, layout.features) for key, named in given.items()}


@partial(jax.jit, static_argnums=0, inline=True)
def _compute_by_shard(form: _Form, arrays: Arrays, parameters: Arrays) -> Result:
    x = _wider_first(arrays)["x"]
    parameters = {name: spread(form.plan.spec, x, p) for name, p in parameters.items()}
    return on_each_shard(arrays["x"], partial(_compute, form), arrays, parameters)


@partial(jax.jit, static_argnums=0, inline=True)
def _compute(form: _Form, arrays: Arrays, parameters: Arrays) -> Result:
    plan, arrays = form.plan, _wider_first(arrays)
    parameters = {name: spread(plan.spec, arrays["x"], p) for name, p in parameters.items()}
    if form.scale_offset and "scale" in parameters:
        parameters["scale"] += form.scale_offset
    if not form.cast_before_scale:
        return _normalize(plan, form.groups, arrays, _modulated(parameters))
    skip = arrays.pop("skip", None)
    bare = replace(plan, spec=replace(plan.spec, activation=None))
    h, total = _normalize(bare, form.groups, arrays, {})
    y = _finish_in_steps(plan.spec, h, parameters, skip)
    return Result(clean_overflow(y, arrays.get("mask")), total)


def _wider_first(arrays: Arrays) -> Arrays:
    """A backend takes `x` in the dtype of the sum, and a residual in that or a narrower one."""
    if "residual" not in arrays:
        return dict(arrays)
    x, residual = arrays["x"], arrays["residual"]
    dtype = promoted(x.dtype, residual.dtype)
    if x.dtype != dtype:
        x, residual = residual, x
    return arrays | {"x": x.astype(dtype), "residual": residual}


def _modulated(parameters: Arrays) -> Arrays:
    """`(h * scale + bias) * (1 + stretch) + shift`, as one scale and one bias."""
    merged: Arrays = {name: parameters[name] for name in ("scale", "bias") if name in parameters}
    if "stretch" in parameters:
        factor = 1 + parameters["stretch"]
        merged = {"scale": factor} | {name: value * factor for name, value in merged.items()}
    if "shift" in parameters:
        merged["bias"] = merged.get("bias", 0) + parameters["shift"]
    return merged


def _finish_in_steps(spec: Spec, h: Array, parameters: Arrays, skip: Array | None) -> Array:
    """Applies the parameters to a rounded `h` as arithmetic in its dtype would."""
    wide = working_dtype(spec.dtype)

    def rounded(values: Array) -> Array:
        return widen(values.astype(spec.dtype), wide)

    z = rounded(h)
    if "scale" in parameters:
        z = rounded(z * rounded(parameters["scale"]))
    if "bias" in parameters:
        z = rounded(z + rounded(parameters["bias"]))
    if "stretch" in parameters:
        z *= 1 + parameters["stretch"].astype(wide)
    for addend in (parameters.get("shift"), skip):
        z = z if addend is None else z + addend.astype(wide)
    return RULES[spec.activation].differentiable(z).astype(spec.dtype)


def _normalize(plan: Plan, groups: int | None, arrays: Arrays, parameters: Arrays) -> Result:
    shape, spec = arrays["x"].shape, plan.spec
    varied = {axis for p in parameters.values() for axis, n in enumerate(p.shape) if n != 1}
    features, reduced = varied.union(spec.features), spec.reduced
    inputs = arrays | parameters
    if groups is not None:  # the channel axis becomes (groups, width), and the width is reduced
        (channel,) = spec.features
        inputs = {
            name: split_axis(a, channel, groups, shape[channel] // groups) if a.ndim else a
            for name, a in inputs.items()
        }
        features = {channel, *(axis + (axis >= channel) for axis in features)}
        reduced = tuple(axis + (axis >= channel) for axis in reduced)
    plan = replace(plan, spec=replace(spec, features=tuple(sorted(features)), reduced=reduced))
    y, total, _ = normalize(*with_room_for_skip(plan, inputs))
    return Result(clean_overflow(y.astype(spec.dtype).reshape(shape), arrays.get("mask")), total)
