"""Labels the parameters of a traced program by what they do in it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxnorm._audit import own_layers
from jaxnorm._audit.flow import COPIES, Flow, earlier, later, search
from jaxnorm._audit.roles import OTHER, Roles, Use
from jaxnorm._fuse import roots
from jaxnorm._fuse.arguments import TracedCall
from jaxnorm._fuse.graph import Step, Value
from jaxnorm._fuse.survey import survey

_PRODUCTS = ("dot_general", "conv_general_dilated")
_SLICES = ("part", "piece", "carry")
# What may be done to a stored variance, such as correcting its bias.
_STORED = (*COPIES, "add", "sub", "mul", "div", "max", "min", "select", "power", *_SLICES)
_BLACK_BOXES = ("pallas_call", "ffi_call", "pure_callback", "call_exported")


def label_tree(trace: Callable[[Any], TracedCall], params: Any, unused: str) -> Any:
    """A tree like `params`. `trace` traces a call that has such a tree as an argument."""
    paths, structure = jax.tree.flatten_with_path(params)
    # Each leaf is a new object, so that it can be told from the call's other arrays.
    leaves = [_abstract(leaf) for _, leaf in paths]
    call = trace(jax.tree.unflatten(structure, leaves))
    with Flow(call.jaxpr, survey(call.jaxpr)) as flow:
        inputs = dict(zip(map(id, call.arrays), flow.inputs, strict=True))
        names = {
            inputs[id(leaf)]: f"params{jax.tree_util.keystr(path)}"
            for (path, _), leaf in zip(paths, leaves, strict=True)
            if id(leaf) in inputs
        }
        labels = dict.fromkeys((value for value in names if value.users), OTHER)
        labels |= _norm_labels(flow, names)
    values = (inputs.get(id(leaf)) for leaf in leaves)
    return jax.tree.unflatten(structure, [labels.get(v, unused) if v else OTHER for v in values])


def _abstract(leaf: Any) -> Any:
    is_array = isinstance(leaf, float) or hasattr(leaf, "dtype")
    if not is_array:
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.update()
    return jax.eval_shape(lambda array: array, leaf)


def _norm_labels(flow: Flow, names: dict[Value, str]) -> dict[Value, str]:
    roles = Roles(flow, names)
    given = [*flow.inputs, *(value for value in flow.constants if value.number is None)]
    of_data = flow.downstream(value for value in given if value not in names)
    first: dict[Value, Use] = {}
    for norm in filter(_is_norm, flow.steps):
        for use in [] if _is_of_kernel(norm, of_data) else roles.of(norm):
            if first.setdefault(use.leaf, use).label != use.label:
                raise _unclear(names[use.leaf], "is both a scale and a bias", flow.place(use.step))
    for leaf, step in _other_uses(flow, roles, of_data):
        if step.name in _PRODUCTS and leaf in first:
            raise _unclear(names[leaf], "belongs to a norm, and is a kernel too", flow.place(step))
        if step.name in _BLACK_BOXES and leaf not in first:
            problem = f"goes into {step.name}, where its role cannot be seen"
            raise _unclear(names[leaf], problem, flow.place(step))
    return {leaf: use.label for leaf, use in first.items()}


def _is_norm(step: Step) -> bool:
    if step.kind == "norm" or roots.squared_value(step):
        return True
    if step.kind != "power" or step.exponent not in (0.5, -0.5):
        return False
    # A batch norm in evaluation takes the root of a stored variance and an epsilon.
    made_of = search(step.operands, earlier, lambda value: value.kind in _STORED)
    sums = (value for value in made_of if value.kind in ("add", "max"))
    has_epsilon = any(v.number is not None and v.number < 1 for s in sums for v in s.operands)
    return has_epsilon and not any(map(_is_computed, made_of))


def _is_computed(value: Value) -> bool:
    if value.step is None or value.dtype == bool or value.step.name in ("dynamic_slice", "gather"):
        return False
    return value.kind not in (*_STORED, "join") or roots.square_of(value) is not None


def _is_of_kernel(norm: Step, of_data: set[Value]) -> bool:
    """Whether it normalizes parameters, which then multiply the data as a matrix or a filter."""
    start = own_layers.output(norm) if norm.kind == "norm" else norm.results[0]

    def is_product(value: Value) -> bool:
        return value.step is not None and value.step.name in _PRODUCTS

    nearby = search([start], later, lambda value: value not in of_data and not is_product(value))
    return any(is_product(value) and value in of_data for value in nearby)


def _other_uses(flow: Flow, roles: Roles, of_data: set[Value]) -> Iterator[tuple[Value, Step]]:
    """The parameters that multiply data as a matrix, and the vectors that go out of sight."""
    for step in flow.steps:
        for value in [] if of_data.isdisjoint(step.operands) else step.operands:
            is_kernel = step.name in _PRODUCTS and step.kind == "opaque"
            is_vector = sum(n > 1 for n in value.shape) == 1
            if is_kernel or (step.name in _BLACK_BOXES and is_vector):
                yield from ((leaf, step) for leaf in roles.leaves_of.get(value, ()))


def _unclear(name: str, problem: str, place: tuple[str, int]) -> ValueError:
    file, line = place
    return ValueError(
        f"param_labels: cannot label {name}, which {problem}, at {file}:{line}. Leave it out of "
        "params and label it yourself, or give each of its roles an array of its own."
    )
