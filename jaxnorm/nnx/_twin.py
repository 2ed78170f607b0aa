"""Calls an NNX layer with other values for some of its parameters, without storing those."""

from typing import Any

from flax import nnx
from jax import Array

from jaxnorm.nnx._by_path import Path


def call_with(layer: nnx.Module, values: dict[Path, Array], args: Any, kwargs: Any) -> Any:
    """Calls a twin of `layer` that has these `values`, and shares every other variable.

    Whatever the call assigns in the twin is then assigned in `layer`.
    """
    graphdef, state = nnx.split(layer, graph=True)
    variables: dict[Path, Any] = dict(nnx.to_flat_state(state))
    for path, value in values.items():
        variables[path] = variables[path].replace(value)
    twin: Any = nnx.merge(graphdef, nnx.from_flat_state(variables))
    nodes, copies = (dict(nnx.iter_graph(root, graph=True)) for root in (layer, twin))
    pairs = [(nodes[path], copy, _contents(copy)) for path, copy in copies.items() if path in nodes]
    originals = {id(copy): node for node, copy, _ in pairs}
    result = twin(*args, **kwargs)
    for node, copy, before in pairs:
        _repeat_changes(node, before, _contents(copy), originals)
    return result


def _contents(node: Any) -> dict[Any, Any]:
    if isinstance(node, nnx.Pytree):
        return {k: v for k, v in vars(node).items() if not k.startswith("_pytree__")}
    if isinstance(node, list):
        return dict(enumerate(node))
    return dict(node) if isinstance(node, dict) else {}


def _repeat_changes(node: Any, before: Any, after: Any, originals: dict[int, Any]) -> None:
    is_module = isinstance(node, nnx.Pytree)
    for key in reversed([key for key in before if key not in after]):
        delattr(node, key) if is_module else node.pop(key)
    for key, value in after.items():
        if key in before and before[key] is value:
            continue
        value = originals.get(id(value), value)
        if is_module:
            setattr(node, key, value)
        elif isinstance(node, list):
            node[key : key + 1] = [value]
        else:
            node[key] = value
