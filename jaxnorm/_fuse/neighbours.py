"""Grows a norm by the steps around it that the same pass over memory can do."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxnorm._core.meshes import varying_type
from jaxnorm._functional.general import fits_a_kernel
from jaxnorm._fuse import equations, layouts
from jaxnorm._fuse.equations import holds, precision
from jaxnorm._fuse.graph import Graph, Step, Value
from jaxnorm._fuse.layouts import Layout, Mismatch
from jaxnorm._fuse.matching import Norm, as_norm
from jaxnorm._fuse.reading import Cancels

# A larger constant is more likely a way to round, and must be added exactly as it was written.
_LARGEST_CONSTANT_BIAS = 64

Taken = Collection[Step]  # the steps that other norms have


def _is_free(norm: Norm, step: Step, taken: Taken) -> bool:
    is_plain = step.kind == "opaque" or not step.special_option
    return is_plain and step not in taken and step.equation.ctx == norm.read.anchor.equation.ctx


def _only_user(norm: Norm, value: Value, taken: Taken) -> Step | None:
    if len(value.users) == 1 and not value.is_result and _is_free(norm, value.users[0], taken):
        return value.users[0]
    return None


def _with_parameters(first: Norm, taken: Taken) -> list[Norm]:
    """The norm after each scale or bias that follows, up to a cast or a value with other users."""
    stages, value = [first], first.result
    while step := _only_user(first, value, taken):
        if step.kind not in ("view", "mark", "mul", "div", "add", "sub", "neg", "dot"):
            break
        value = step.results[0]
        try:
            longer = as_norm(first.read, value)
        except Mismatch:
            if isinstance(first.read.obstacles.get(value), Cancels):
                return []
            break
        if step.kind not in ("view", "mark"):
            if not _is_worth_taking(longer, stages[-1]):
                break
            stages.append(replace(longer, addends=first.addends))
    return stages[1:]


def _is_worth_taking(norm: Norm, before: Norm) -> bool:
    """Not a gate or a skip, which is as large as `x`, nor what would cost the norm its kernel."""
    if abs(norm.bias.constant()) > _LARGEST_CONSTANT_BIAS:
        return False
    if norm.parameters == before.parameters:
        return True
    if math.prod(norm.shape[axis] for axis in norm.features) < norm.x.size:
        had_kernel = fits_a_kernel(before.shape, before.reduced, before.features)
        return not had_kernel or fits_a_kernel(norm.shape, norm.reduced, norm.features)
    # The parameters of a norm of one example are that large too.
    is_example = layouts.span(norm.statistics.kept) == 1 or norm.x.size in norm.x.shape
    return is_example and len(norm.scale.factors()) <= 1 and len(norm.bias.factors()) <= 1


class End(NamedTuple):
    """A norm's result, after the reshapes and transposes that follow it."""

    value: Value
    layout: Layout  # of x in it
    views: tuple[Step, ...] = ()


def _end(norm: Norm, taken: Taken) -> End:
    end = End(norm.result, norm.layout)
    while (step := _only_user(norm, end.value, taken)) and step.kind == "view":
        if step.results[0].size != norm.x.size:
            break
        try:
            layout = layouts.compose(end.layout, step.view())
        except Mismatch:
            break
        end = End(step.results[0], layout, (*end.views, step))
    return end


def _extended(norm: Norm, end: End, *steps: Step, **changes: Any) -> Norm:
    region = (*norm.steps, *end.views, *steps)
    return replace(norm, steps=region, result=steps[-1].results[0], layout=end.layout, **changes)


def _with_cast(norm: Norm, taken: Taken) -> list[Norm]:
    end = _end(norm, taken)
    step = _only_user(norm, end.value, taken)
    if step is None or step.name != "convert_element_type":
        return []
    is_first_rounding = holds(precision(end.value.dtype), precision("float32"))
    if is_first_rounding and step.results[0].dtype.name in ("float16", "bfloat16", "float32"):
        return [_extended(norm, end, step)]
    return []


def _with_skip(norm: Norm, taken: Taken) -> list[Norm]:
    end = _end(norm, taken)
    step = _only_user(norm, end.value, taken)
    if step is None or step.kind != "add":
        return []
    others = [operand for operand in step.operands if operand is not end.value]
    if len(others) != 1 or others[0].number is not None:
        return []
    if not others[0].shape == end.value.shape == step.results[0].shape:
        return []
    return [_extended(norm, end, step, skip=(others[0], layouts.inverse(end.layout, norm.x.size)))]


def _with_activation(norm: Norm, taken: Taken) -> list[Norm]:
    end = _end(norm, taken)
    users = sorted(end.value.users, key=lambda user: user.kind)
    if end.value.is_result or not all(_is_free(norm, u, taken) for u in users):
        return []
    if len(users) == 1 and _is_relu(users[0]):
        return [_extended(norm, end, *users, activation="relu")]
    is_gated = [user.kind for user in users] == ["logistic", "mul"]
    if is_gated and _only_user(norm, users[0].results[0], taken) is users[1]:
        return [_extended(norm, end, *users, activation="silu")]
    return []


def stages(norm: Norm, taken: Taken) -> list[Norm]:
    """`norm`, and then what it is after each further step that it can take in."""
    found = [norm]
    if norm.skip or norm.activation:  # a layer of ours has them, and nothing can come after them
        return found
    for extend in (_with_parameters, _with_cast, _with_skip, _with_activation, _with_cast):
        found += extend(found[-1], taken)
    return found


def with_residual(norm: Norm, taken: Taken) -> Iterator[Norm]:
    """The norm that also adds up its input, if it can. It must be over the last axes."""
    x, squares = norm.x, norm.divisor.squares
    add = x.step if x.kind == "add" else None
    if add is None or not _is_free(norm, add, taken):
        return
    if any(addend.shape != x.shape or addend.number is not None for addend in x.operands):
        return
    is_last = [stride for _, stride in norm.statistics.reduced] == [1] and norm.shape == x.shape
    is_one_pass = not squares.sync.names and not squares.mask
    if is_last and is_one_pass and varying_type(x.type) == varying_type(norm.result.type):
        twins = (twin.step for twin in norm.read.graph.twins[x] if twin.step not in taken)
        steps = sorted([add, *filter(None, twins), *norm.steps], key=lambda step: step.index)
        yield replace(norm, steps=tuple(steps), addends=tuple(x.operands))


def _is_made(value: Value, kind: str, *operands: Value | float) -> bool:
    """Whether a step of this kind makes it of these values and constants."""
    given = (operand if operand.number is None else operand.number for operand in value.operands)
    return value.kind == kind and tuple(given) == operands


def _has_value_of_relu(step: Step) -> bool:
    if step.name not in equations.WITH_OWN_JVP or len(step.results) != 1:
        return False
    with Graph(equations.bodies(step.equation)[0]) as body:
        return _is_made(body.results[0], "max", body.inputs[0], 0)


def _is_relu(step: Step) -> bool:
    """Whether it has the value and the derivative of `jax.nn.relu`, which `maximum` has not."""
    if not _has_value_of_relu(step):
        return False
    like = step.operands[0].type
    jvp = jax.make_jaxpr(partial(jax.jvp, lambda x: equations.bind(step.equation, [x])[0]))
    try:
        with step.equation.ctx.manager:
            jaxpr = jvp([like], [like])
    except Exception:  # a rule is the user's code, which a program without `grad` never runs
        return False
    with Graph(jaxpr) as rule:
        (x, tangent), (y, moved) = rule.inputs, rule.results
        if (
            y.operands != [x]
            or not (y.step and _has_value_of_relu(y.step))
            or moved.kind != "select"
        ):
            return False
        is_positive = moved.operands[0]
        return _is_made(is_positive, "gt", x, 0) and _is_made(
            moved, "select", is_positive, 0, tangent
        )
