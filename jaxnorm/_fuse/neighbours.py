"""Grows each norm by the steps around it that the same pass over memory can do."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from jaxnorm._core.meshes import varying_type
from jaxnorm._functional.general import fits_a_kernel
from jaxnorm._fuse import layouts
from jaxnorm._fuse.algebra import Total
from jaxnorm._fuse.layouts import Layout, Mismatch
from jaxnorm._fuse.matching import Norm, as_norm
from jaxnorm._fuse.program import Step, Value, holds, is_relu, precision
from jaxnorm._fuse.reading import Cancels

# A larger constant is more likely a way to round, and must be added exactly as it was written.
_LARGEST_CONSTANT_BIAS = 64


def _only_user(value: Value, taken: set[Step]) -> Step | None:
    is_alone = len(value.users) == 1 and not value.is_result
    return value.users[0] if is_alone and value.users[0] not in taken else None


def with_parameters(first: Norm, taken: set[Step]) -> Norm:
    """Takes in the scales and biases that follow, up to a cast or a value with other users."""
    norm, value = first, first.result
    while (step := _only_user(value, taken)) and not (first.skip or first.activation):
        if step.kind not in ("view", "mark", "mul", "div", "add", "sub", "neg", "dot"):
            break
        value = step.results[0]
        try:
            longer = as_norm(first.read, first.anchor, value)
        except Mismatch:
            return first if isinstance(first.read.obstacles.get(value), Cancels) else norm
        if step.kind not in ("view", "mark"):
            if not _is_worth_taking(longer, norm):
                break
            norm = replace(longer, addends=first.addends, route=first.route)
    return norm


def _is_worth_taking(norm: Norm, before: Norm) -> bool:
    """Not a gate or a skip, which is as large as `x`, nor what would cost the norm its kernel."""
    if abs(norm.bias.constant()) > _LARGEST_CONSTANT_BIAS:
        return False
    if norm.operands == before.operands:
        return True
    if math.prod(norm.shape[axis] for axis in norm.features) < norm.x.size:
        has_kernel = [fits_a_kernel(n.shape, n.reduced, n.features) for n in (before, norm)]
        return has_kernel != [True, False]
    # The parameters of a norm of one example are that large too.
    is_example = layouts.span(norm.statistics.kept) == 1 or norm.x.size in norm.x.shape
    return is_example and len(norm.scale.factors()) <= 1 and len(norm.bias.factors()) <= 1


def _views(norm: Norm, taken: set[Step]) -> Iterator[tuple[Value, Layout]]:
    """The result, and the reshapes and transposes of it that follow, with the layout of `x`."""
    value, layout = norm.result, norm.layout
    yield value, layout
    while (step := _only_user(value, taken)) and step.kind == "view":
        if (value := step.results[0]).size != norm.x.size:
            return
        try:
            layout = layouts.compose(layout, step.view())
        except Mismatch:
            return
        yield value, layout


def with_cast(norm: Norm, taken: set[Step]) -> Norm:
    *_, (value, layout) = _views(norm, taken)
    step = _only_user(value, taken)
    if step is None or step.kind != "round" or step.name != "convert_element_type":
        return norm
    result = step.results[0]
    is_first = holds(precision(value.dtype), precision("float32")) and norm.skip is None
    if is_first and result.dtype.name in ("float16", "bfloat16", "float32"):
        return replace(norm, result=result, layout=layout)
    return norm


def with_skip(norm: Norm, taken: set[Step]) -> Norm:
    *_, (value, layout) = _views(norm, taken)
    step = _only_user(value, taken)
    if norm.skip or norm.activation or step is None or step.kind != "add":
        return norm
    others = [v for v in step.operands if v is not value]
    result = step.results[0]
    if len(others) != 1 or not others[0].shape == value.shape == result.shape:
        return norm
    if others[0].number is not None or result.dtype != value.dtype:
        return norm
    skip = others[0], layouts.inverse(layout, value.size)
    return replace(norm, result=result, layout=layout, skip=skip)


def with_activation(norm: Norm, taken: set[Step]) -> Norm:
    *_, (value, layout) = _views(norm, taken)
    if norm.activation or value.is_result or taken & set(value.users):
        return norm
    if len(value.users) == 1 and is_relu(value.users[0]):
        return replace(norm, result=value.users[0].results[0], layout=layout, activation="relu")
    if sorted(user.kind for user in value.users) == ["logistic", "mul"]:
        gate, product = sorted(value.users, key=lambda user: user.kind)
        if _only_user(gate.results[0], taken) is product:
            return replace(norm, result=product.results[0], layout=layout, activation="silu")
    return norm


def grow(norm: Norm, taken: set[Step]) -> Norm:
    """`norm` with all that follows it. Its last steps join `taken`, which no other norm gets."""
    for extend in (with_parameters, with_cast, with_skip, with_activation, with_cast):
        norm = extend(norm, taken)
        taken.update(filter(None, [norm.result.step]))
    return norm


def share(norm: Norm, taken: set[Step], ends: set[Step]) -> Norm:
    """Lets the norm's call also give the program its statistics, and the sum that is its input.

    `ends` are the last steps of all norms.
    """
    x, statistics, center = norm.x, norm.statistics, norm.divisor.center
    if norm.addends and not _can_wait([x], norm, ends):  # a layer of ours, which then stays
        return replace(norm, addends=())
    if varying_type(x.type) != varying_type(norm.result.type):
        return norm
    shared = {}
    formulas = {"mean": statistics.mean} if center else {}
    formulas["var"] = statistics.var(center)
    for value, sum_ in norm.read.sums.items():
        totals = [f for f in sum_.factors() if isinstance(f.atom, Total) and f.atom.of is x]
        if not totals or (value.step in taken and value.step is not norm.anchor):
            continue
        for name, formula in formulas.items():
            with suppress(Mismatch):
                if ratio := sum_.ratio(formula.through(totals[0].layout), norm.read.tolerance):
                    shared[value] = name, totals[0].layout, ratio
    if _can_wait(list(shared), norm, ends):
        norm = replace(norm, shared=shared)
        taken.update(value.step for value in shared if value.step)
    adding = replace(norm, addends=tuple(x.operands))
    if x.step and x.step not in taken and _adds_in_its_pass(norm) and _can_wait([x], adding, ends):
        taken.add(x.step)
        return adding
    return norm


def _adds_in_its_pass(norm: Norm) -> bool:
    """Only a norm over the last axes can, and only with nothing between its sums and their use."""
    x, squares, shape = norm.x, norm.divisor.squares, norm.shape
    if x.kind != "add" or any(v.shape != x.shape or v.number is not None for v in x.operands):
        return False
    is_last = [stride for _, stride in norm.statistics.reduced] == [1]
    return is_last and shape == norm.x.shape and not squares.sync.names and not squares.mask


def _can_wait(values: list[Value], norm: Norm, ends: set[Step]) -> bool:
    """Whether all that uses these values before the norm's last step may come after it instead."""
    operands, seen = norm.operands, set(values)
    while values:
        if (value := values.pop()) in operands:
            return False
        for user in value.users:
            if user.index < norm.result.index:
                if user.has_effects or user in ends:
                    return False
                values += [result for result in user.results if result not in seen]
                seen.update(user.results)
    return True
