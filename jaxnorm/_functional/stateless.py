"""What layer, RMS, group and instance norm share, once their axes are known.

The order is: residual, normalize, parameters, modulation, skip, activation. What only shapes the
parameters, or composes other steps, is done here once for all backends.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Arrays, Axes, Spec, promoted, working_dtype
from jaxnorm._backends.xla.activations import FORMULAS
from jaxnorm._backends.xla.values import clean_overflow, clean_padding, is_kept, widen
from jaxnorm._core.checks import (
    Checker,
    check_constant,
    check_flag,
    is_unchecked,
    spoil_unless_mask,
)
from jaxnorm._core.meshes import on_each_shard, sharded_like, splits_only
from jaxnorm._core.normalize import normalize
from jaxnorm._core.plan import Plan
from jaxnorm._core.primitive import INLINE
from jaxnorm._functional.inputs import plan_call, split_axis, spread

Modulation = tuple[ArrayLike | None, ArrayLike | None]


def normalize_stateless(
    check: Checker,
    features: Axes,
    reduced: Axes,
    *,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    scale_offset: float,
    groups: int | None = None,
    cast_before_scale: bool = False,
    modulation: Modulation | None = None,
    **options: Any,
) -> Any:
    """`y`, or `(y, x + residual)` if there is a `residual` among the `options`.

    With `groups`, the one feature axis is cut into that many. The other options are `plan_call`'s.
    """
    x, layer = check.x, check.layer
    addends = {}
    if "residual" in options:
        addends["residual"] = check.like_x("residual", options.pop("residual"))
    plan, arrays = plan_call(check, features, reduced, **options)
    arrays |= addends
    scale_offset = check_constant(layer, "scale_offset", scale_offset, low=-math.inf)
    static = plan, groups, scale_offset, check_flag(layer, "cast_before_scale", cast_before_scale)
    parameters = _checked_parameters(check, features, groups, scale, bias, modulation)
    if is_unchecked(mask := options.get("mask")):
        unit = jnp.full([x.shape[axis] for axis in features], 1.0 - scale_offset)
        parameters["scale"] = spoil_unless_mask(parameters.get("scale", unit), mask)
    unreduced = set(range(x.ndim)) - set(reduced)
    with jax.named_scope(layer):
        if plan.route.wants_kernels and splits_only(x, unreduced):
            wider = _wider_first(arrays)["x"]
            parameters = {name: spread(plan.spec, wider, p) for name, p in parameters.items()}
            y, total = on_each_shard(_compute, static, x, arrays, parameters)
        else:
            like, free = (x, x if addends else None), unreduced - set(features)
            y, total = sharded_like(like, partial(_compute, *static), arrays, parameters, free=free)
    return (y, total) if addends else y


def check_modulation(layer: str, modulation: Any) -> Modulation:
    if modulation is None:
        return None, None
    if not isinstance(modulation, tuple | list) or len(modulation) != 2:
        raise TypeError(f"{layer}: modulation must be a pair (scale, shift), of arrays or None.")
    return modulation[0], modulation[1]


def _checked_parameters(
    check: Checker, features: Axes, groups: int | None, scale: Any, bias: Any, modulation: Any
) -> Arrays:
    stretch, shift = check_modulation(check.layer, modulation)
    given = {
        "scale": ("scale", scale),
        "bias": ("bias", bias),
        "stretch": ("modulation's scale", stretch),
        "shift": ("modulation's shift", shift),
    }
    given = {key: (name, value) for key, (name, value) in given.items() if value is not None}
    channels = check.x.shape[features[0]] if groups else None
    for name, value in given.values():
        if groups != channels and check.array(name, value).shape == (groups,):
            raise check.error(
                f"{name} has one value for each of {groups} groups, but needs one for each "
                f"of {channels} channels. Repeat each value for its group, with jnp.repeat."
            )
    return {key: check.parameter(*named, features) for key, named in given.items()}


@partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=INLINE)
def _compute(
    plan: Plan,
    groups: int | None,
    scale_offset: float,
    cast_before_scale: bool,
    arrays: Arrays,
    parameters: Arrays,
) -> tuple[Array, Array | None]:
    """`y`, and the total if there is a residual."""
    arrays = _wider_first(arrays)
    mask = arrays.get("mask")
    parameters = {
        name: _without_garbage(plan.spec, spread(plan.spec, arrays["x"], p), mask)
        for name, p in parameters.items()
    }
    if scale_offset and "scale" in parameters:
        parameters["scale"] += scale_offset
    if not cast_before_scale:
        return _normalize(plan, groups, arrays, _modulated(parameters))
    skip = arrays.pop("skip", None)
    if skip is not None:
        skip = clean_padding(skip.astype(working_dtype(plan.spec.dtype)), mask)
    bare = replace(plan, spec=replace(plan.spec, activation=None))
    h, total = _normalize(bare, groups, arrays, {})
    y = _finish_in_steps(plan.spec, h, parameters, skip)
    return clean_overflow(y, mask), total


def _without_garbage(spec: Spec, parameter: Array, mask: Array | None) -> Array:
    """A parameter that each example or token has for itself has padding too.

    It multiplies the padding of `x`, so it counts as garbage from the root of that one's limit.
    """
    shared = [axis for axis, n in enumerate(parameter.shape) if n == 1]
    if mask is None or {*shared, *spec.features} == set(range(parameter.ndim)):
        return parameter
    is_used = jnp.any(mask, shared, keepdims=True)
    return jnp.where(is_kept(parameter * parameter, is_used), parameter, 0)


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
    return FORMULAS[spec.activation].differentiable(z).astype(spec.dtype)


def _normalize(
    plan: Plan, groups: int | None, arrays: Arrays, parameters: Arrays
) -> tuple[Array, Array | None]:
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
    outputs = normalize(plan, inputs)
    return outputs["y"].reshape(shape), outputs["total"] if "residual" in arrays else None
