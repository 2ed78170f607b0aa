"""Gathers what is known of each norm of a program, for the rules that look for mistakes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax.numpy as jnp

from jaxnorm._audit import own_layers
from jaxnorm._audit.anatomy import Anatomy, Epsilon, dissect
from jaxnorm._audit.flow import Flow, later, search
from jaxnorm._core import routing
from jaxnorm._fuse import equations
from jaxnorm._fuse.graph import Step, Value
from jaxnorm._fuse.patch import Patch
from jaxnorm._fuse.report import Row, is_our_layer, norm_sites, row_of
from jaxnorm._fuse.splicing import FUSED_SCOPE
from jaxnorm._fuse.survey import Around, Site, Survey

_LENGTHS = ("l2_normalize", "weight_norm")
_RENORM = "it is a batch renorm, which fuse does not replace: use jaxnorm's BatchRenorm"


class Origins:
    """Where the values of a program come from, and where they go."""

    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        given = [*flow.inputs, *(value for value in flow.constants if value.number is None)]
        self._arrays = [value for value in given if equations.is_plain(value.type)]

    @cached_property
    def of_data(self) -> set[Value]:
        """Not random numbers alone, and not gradients, which an optimizer may normalize."""
        steps = (s for s in self.flow.steps if equations.went_through(s.equation, "transpose"))
        gradients = self.flow.downstream(value for step in steps for value in step.results)
        return self.flow.downstream(v for v in self._arrays if v.dtype != "uint32") - gradients

    @cached_property
    def differentiable(self) -> set[Value]:
        floats = (value for value in self._arrays if jnp.issubdtype(value.dtype, jnp.floating))
        needed = self.flow.upstream(self.flow.results, barrier="stop_gradient")
        return self.flow.downstream(floats, barrier="stop_gradient") & needed


@dataclass(frozen=True, eq=False)
class Suspect:
    """A norm that may have a mistake. One of our own layers has no `anatomy`."""

    site: Site
    around: Around
    step: Step  # the root, or the call of our layer
    row: Row
    anatomy: Anatomy | None
    origins: Origins
    epsilons: list[Epsilon] | None = None  # None if unknown
    count: int | None = None  # of the values behind each statistic, if one device has them all


def suspects(flow: Flow, found: Survey) -> list[Suspect]:
    """One for each norm, even if it takes the root of its variance more than once."""
    origins = Origins(flow)
    every = [_suspect(site, around, origins) for site, around in norm_sites(found)]
    groups: dict[Any, list[Suspect]] = {}
    for suspect in every:
        key = suspect.anatomy.squares if suspect.anatomy else suspect
        groups.setdefault(key, []).append(suspect)
    chosen = (suspect for group in groups.values() for suspect in _representatives(group))
    return sorted(chosen, key=lambda suspect: suspect.step.index)


def _representatives(group: list[Suspect]) -> Iterator[Suspect]:
    """Of the roots of one sum of squares: the fused ones, or else the one that normalizes."""
    if fused := [suspect for suspect in group if suspect.row.status == "fused"]:
        yield from fused
        return
    last = max(reversed(group), key=lambda s: bool(s.anatomy and s.anatomy.to_result))
    if any(_is_renorms_ratio(suspect.step) for suspect in group):
        last = replace(last, row=replace(last.row, layer="batch_renorm", reason=_RENORM))
    yield last


def _is_renorms_ratio(root: Step) -> bool:
    """Whether it is divided by another root, and that ratio is clipped and has no gradient."""
    size = root.results[0].size
    nearby = search(root.results, later, lambda value: value.size == size)
    steps = [value.step for value in nearby if value.step and value.size == size]
    kinds = {step.kind for step in steps}
    is_clipped = {"max", "min"} <= kinds or any(step.name == "clamp" for step in steps)
    return size > 1 and is_clipped and {"div", "stop_gradient"} <= kinds


def _suspect(site: Site, around: Around, origins: Origins) -> Suspect:
    flow = origins.flow
    step, row = flow.step_at[around, site.anchor], row_of(site, around)
    our_layer = row.layer if is_our_layer(site) else None
    row = replace(row, module=_module((*around, site.anchor), our_layer))
    anatomy = None if step.kind == "norm" else dissect(step)
    epsilons, count = None, None
    if step.kind == "norm":
        x = own_layers.operands(step)["x"]
        row = replace(row, shape=x.type.shape, dtype=x.dtype.name)
        if spec := own_layers.spec(step):
            row = replace(row, axes=spec.reduced)
            epsilons = None if own_layers.is_stand_in(step) else [Epsilon(spec.epsilon, step)]
            if own_layers.is_whole_pass(step):
                count = math.prod(x.shape[axis] for axis in spec.reduced)
    elif anatomy:
        row = _as_written(row, anatomy)
        epsilons = anatomy.epsilons
        count = None if anatomy.is_synced or epsilons is None else anatomy.count
    if isinstance(site, Patch):
        row = _as_matched(row, site)
    # A call of ours has the epsilon for the mean square, where these layers have one for the sum.
    is_length = row.layer in _LENGTHS
    if epsilons is not None and (anatomy or not is_length):
        row = replace(row, epsilon=_short(sum(epsilon.value for epsilon in epsilons)))
    elif isinstance(site, Patch) and not is_length and not our_layer:
        row = replace(row, epsilon=_short(site.replacement.epsilon))
    if anatomy and our_layer:  # these are the formulas of our "autodiff" backend
        anatomy = epsilons = count = None
    return Suspect(site, around, step, row, anatomy, origins, epsilons, count)


def _short(number: float) -> float:
    """Without the digits that rounding to float32 gave it."""
    return float(f"{number:.6g}")


def _module(enclosing: Around, our_layer: str | None) -> str:
    """Without the scopes that jaxnorm opens itself."""
    names = [name for equation in enclosing for name in equations.scopes(equation)]
    ours = (our_layer, FUSED_SCOPE)
    return "/".join(n for n in names if n not in ours and not routing.request_among([n]))


def _as_matched(row: Row, patch: Patch) -> Row:
    call = patch.replacement
    return replace(
        row,
        shape=tuple(map(call.symbols.real, call.shape)),
        axes=call.reduced,
        dtype=patch.inputs[call.addends[0].place].aval.dtype.name,
    )


def _as_written(row: Row, anatomy: Anatomy) -> Row:
    summed, x = anatomy.sums[0], anatomy.inputs[-1]
    shape = summed.operands[0].type.shape
    axes = None
    if summed.kind == "dot":
        axes = tuple(summed.params["dimension_numbers"][0][0])
    elif summed.operands[0].size == anatomy.count * summed.results[0].size:
        axes = tuple(summed.summed_axes()[0])
    row = replace(row, shape=shape, axes=axes, dtype=x.dtype.name)
    if row.layer == "unknown" and anatomy.to_result and axes:
        return replace(row, layer=_layer_name(anatomy, len(shape), axes))
    return row


def _layer_name(anatomy: Anatomy, rank: int, axes: tuple[int, ...]) -> str:
    if not anatomy.is_centred:
        is_mean = any(value.kind in ("mul", "div") for value in anatomy.to_root[1:])
        return "rms_norm" if is_mean else "l2_normalize"
    if 0 in axes and len(axes) < rank:
        return "batch_norm"
    if rank > len(anatomy.inputs[-1].shape):
        return "group_norm"
    return "layer_norm" if rank - 1 in axes else "instance_norm"
