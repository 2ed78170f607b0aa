"""Finds a norm's scale and bias, by following its root to what multiplies it and is added to it."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxnorm._audit import own_layers
from jaxnorm._audit.anatomy import inverts, is_sum
from jaxnorm._audit.flow import COPIES, Flow, earlier, search
from jaxnorm._fuse import equations, roots
from jaxnorm._fuse.graph import Step, Value
from jaxnorm._fuse.reading import is_gate

SCALE, BIAS, OTHER = "norm_scale", "norm_bias", "other"

# The steps that leave a parameter a parameter, as in `1 + scale.astype(dtype)`.
_ARITHMETIC = (*COPIES, "add", "sub", "neg", "mul", "div", "max", "min", "abs", "power")
_KINDS = (*_ARITHMETIC, "logistic", "gt", "select", "part", "stack", "piece", "carry")
_NAMES = ("exp", "log1p", "tanh", "clamp", "eq", "ne", "lt", "le", "ge", "all_gather")


class Use(NamedTuple):
    leaf: Value
    label: str
    step: Step


class _Stage(NamedTuple):
    """How far a value that comes from the root has got."""

    is_inverse: bool = True
    is_applied: bool = False  # whether it has met the input
    scale: Value | None = None
    is_modulated: bool = False  # whether its scale has a factor that is no parameter
    values: int | None = None  # behind each statistic


class Roles:
    """`leaves` are the inputs of the program that may be parameters."""

    def __init__(self, flow: Flow, leaves: Iterable[Value]) -> None:
        floats = (v for v in leaves if equations.is_plain(v.type) and _is_float(v))
        # Each value that is made of parameters alone, element by element, with those parameters.
        self.leaves_of: dict[Value, tuple[Value, ...]] = {leaf: (leaf,) for leaf in floats}
        corrected: set[Value] = set()  # as in batch renorm's `scale * r` and `bias + scale * d`
        for step in flow.steps:
            operands = [value for value in step.operands if value.number is None]
            known = [value for value in operands if value in self.leaves_of]
            if step.kind == "mul" and len(known) == 1 < len(operands):
                (other,) = set(operands) - set(known)
                if other.size <= known[0].size and _is_fixed(other):
                    operands = known
                    corrected.update(step.results)
            elif step.kind == "add":
                operands = [value for value in operands if value not in corrected] or operands
            elif step.name == "dynamic_slice":
                operands = operands[:1]
            elif step.kind not in _KINDS and step.name not in _NAMES:
                continue
            if operands and all(value in self.leaves_of for value in operands):
                found = dict.fromkeys(leaf for value in operands for leaf in self.leaves_of[value])
                self.leaves_of.update(dict.fromkeys(step.results, tuple(found)))

    def of(self, norm: Step) -> list[Use]:
        """`norm` is a root, or the call of one of our own layers."""
        if norm.kind == "norm":
            return list(self._of_own_layer(norm))
        squared = roots.squared_value(norm)
        inputs = roots.inputs_behind(squared) if squared else []
        count = squared.size // norm.results[0].size if squared else None
        stage = _Stage(is_inverse=(norm.exponent or 0) < 0, values=count)
        return list(self._follow(norm.results[0], stage, inputs))

    def _uses(self, value: Value, label: str, step: Step) -> Iterator[Use]:
        return (Use(leaf, label, step) for leaf in self.leaves_of.get(value, ()))

    def _factors(self, value: Value, inputs: Iterable[Value] = ()) -> list[Value]:
        """The parameters that a product has as factors, short of the norm's `inputs`."""

        def is_product(value: Value) -> bool:
            is_open = value not in self.leaves_of and value.original not in inputs
            return is_open and value.kind in (*COPIES, "mul")

        found = search([value], earlier, is_product)
        return [v for v in found if v in self.leaves_of and v.original not in inputs]

    def _terms(self, value: Value, scale: Value | None) -> list[Value]:
        """A bias, also within `bias * (1 + a) + b` or `bias + scale * a`."""
        terms = search([value], earlier, lambda v: v.kind in (*COPIES, "add"))
        products = [term for term in terms if term.kind == "mul"]
        found = [factor for product in (value, *products) for factor in self._factors(product)]
        scales = self.leaves_of.get(scale, ()) if scale else ()
        if any(self.leaves_of[factor] == scales for factor in found):
            found = [term for term in terms if term in self.leaves_of]
        return found

    def _of_own_layer(self, step: Step) -> Iterator[Use]:
        operands, spec = own_layers.operands(step), own_layers.spec(step)
        scales = self._factors(operands["scale"]) if "scale" in operands else []
        for factor in scales:
            yield from self._uses(factor, SCALE, step)
        scale = next(iter(scales), None)
        for bias in self._terms(operands["bias"], scale) if "bias" in operands else []:
            yield from self._uses(bias, BIAS, step)
        is_finished = "skip" in operands or (spec and spec.activation)
        if not is_finished and operands.get("bias") not in self.leaves_of:
            stage = _Stage(is_applied=True, scale=scale)
            yield from self._follow(own_layers.output(step), stage, [operands["x"]])

    def _follow(self, start: Value, first: _Stage, inputs: list[Value]) -> Iterator[Use]:
        """Up to the first bias, or to a step that is no part of a norm."""
        stages = {start: first}
        queue = [(user.index, user) for user in start.users]
        heapq.heapify(queue)
        while queue:
            step = heapq.heappop(queue)[1]
            if len(step.results) != 1 or (result := step.results[0]) in stages:
                continue
            value = next(operand for operand in step.operands if operand in stages)
            others = [v for v in step.operands if v not in stages and v.number is None]
            stage = stages[value]
            if not stage.is_applied and inverts(result, value):
                stage = stage._replace(is_inverse=not stage.is_inverse)
            if not _changes_no_role(step, stage, others):
                if step.kind in ("add", "sub"):
                    for bias in self._biases(others[0], stage):
                        yield from self._uses(bias, BIAS, step)
                is_product = step.kind in ("mul", "div", "dot") and not is_sum(result)
                after = is_product and others and self._multiplied(others[0], stage, inputs)
                if not after:
                    continue
                if after.scale and not stage.scale:
                    yield from self._uses(after.scale, SCALE, step)
                stage = after
            stages[result] = stage
            for user in result.users:
                heapq.heappush(queue, (user.index, user))

    def _multiplied(self, other: Value, stage: _Stage, inputs: list[Value]) -> _Stage | None:
        """`None` if the product is no part of the norm."""
        if self._is_scale(other, stage, inputs):
            return stage._replace(scale=other)
        factor = next(iter(self._factors(other, inputs)), None)
        if stage.is_inverse and not stage.is_applied:  # as in `scale * x / root`
            return stage._replace(is_applied=True, scale=stage.scale or factor)
        if stage.is_applied and factor and not stage.scale:
            return stage._replace(scale=factor, is_modulated=True)
        return None

    def _biases(self, other: Value, stage: _Stage) -> list[Value]:
        if not stage.is_applied:
            return []
        terms = self._terms(other, stage.scale) if stage.is_modulated else [other]
        return [term for term in terms if _has_shape_of_bias(term, stage.scale, stage.values)]

    def _is_scale(self, value: Value, stage: _Stage, inputs: list[Value]) -> bool:
        """A second one, such as a LayerScale, is no longer the norm's."""
        if stage.scale or value not in self.leaves_of:
            return False
        normalized = {leaf for x in inputs for leaf in self.leaves_of.get(x, ())}
        return normalized.isdisjoint(self.leaves_of[value])


def _is_float(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)


def _changes_no_role(step: Step, stage: _Stage, others: list[Value]) -> bool:
    """Such as a cast, a constant factor, a mask, or batch renorm's correction."""
    if step.kind in (*COPIES, "neg") or is_gate(step):
        return True
    if not stage.is_applied and step.kind in ("max", "min", "power", "select"):
        return True
    if step.kind not in ("add", "sub", "mul", "div"):
        return False
    return all(stage.is_applied and _is_fixed(value) for value in others)


def _is_fixed(value: Value) -> bool:
    """Whether it is a mask, or has no gradient."""
    nearby = search([value], earlier, lambda v: v.kind in (*COPIES, "max", "min", "select"))
    return any(v.kind == "stop_gradient" or not _is_float(v) for v in nearby if v.number is None)


def _has_shape_of_bias(value: Value, scale: Value | None, count: int | None) -> bool:
    """A position embedding varies along more axes than the norm's own parameters do."""
    sizes = _own_sizes(value)
    if len(sizes) <= 1:
        return True
    if scale:
        return math.prod(sizes) <= math.prod(_own_sizes(scale))
    is_stacked = value.shape[0] > 1 and 1 in value.shape  # as in an ensemble
    return is_stacked or math.prod(sizes) == count


def _own_sizes(value: Value) -> list[int]:
    """Those above 1, before it was broadcast or split into groups."""
    copies = search([value], earlier, lambda v: v.kind in _ARITHMETIC)
    shapes = ([n for n in v.shape if n > 1] for v in copies if v.number is None)
    return min(shapes, key=len, default=[])
