"""Puts together the `Audit` of a traced call."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax

from jaxnorm._audit import backends, findings, measuring
from jaxnorm._audit.flow import Flow
from jaxnorm._audit.norms import Suspect, suspects
from jaxnorm._audit.roles import SCALE, Roles
from jaxnorm._fuse.arguments import TracedCall
from jaxnorm._fuse.graph import Value
from jaxnorm._fuse.report import Audit
from jaxnorm._fuse.survey import survey


def examine(call: TracedCall, trees: Mapping[str, Any], measures: bool = False) -> Audit:
    """`trees` hold the call's arrays, and their keys begin the paths of its parameters."""
    found = survey(call.jaxpr)
    with Flow(call.jaxpr, found) as flow:
        arrays = dict(zip(flow.inputs, call.arrays, strict=True)) | flow.constants
        if measures:
            _check_concrete(list(arrays.values()))
        is_sharded = any(map(_is_sharded, arrays.values()))
        paths = _paths(arrays, trees)
        roles, norms = Roles(flow, paths), suspects(flow, found)
        measured = measuring.measure(call, found, norms) if measures else {}
        rows, mistakes = [], []
        for norm in norms:
            parameters = tuple(paths[leaf] for leaf in _parameters(norm, roles))
            row = replace(
                norm.row, parameters=parameters, backend=backends.backend(norm, is_sharded)
            )
            mistakes += [(norm, kind, mistake) for kind, mistake in findings.mistakes(norm)]
            if errors := measured.get(norm):
                row = replace(row, error=errors.error, fused_error=errors.fused_error)
                if mistake := measuring.inaccuracy(norm, errors):
                    mistakes.append((norm, "inaccurate", mistake))
            rows.append(row)
        return Audit(tuple(rows), tuple(findings.findings(mistakes)))


def _check_concrete(arrays: list[Any]) -> None:
    if any(isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer) for array in arrays):
        raise TypeError(
            "verify: it runs the function, so it needs real arrays, but got a ShapeDtypeStruct or "
            "a tracer. Call it outside jit with your data, or use audit, which only traces."
        )


def _is_sharded(array: Any) -> bool:
    sharding = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    return sharding is not None and sharding.num_devices > 1


def _parameters(norm: Suspect, roles: Roles) -> list[Value]:
    """Scales first. Any argument may be one here, so a gate is told by its size."""
    uses = sorted(roles.of(norm.step), key=lambda use: use.label != SCALE)
    shape = norm.row.shape or ()
    is_batch = len(shape) > len(norm.row.axes or ())
    leaves = (use.leaf for use in uses if not (is_batch and use.leaf.type.shape == shape))
    return list(dict.fromkeys(leaves))


def _paths(arrays: Mapping[Value, Any], trees: Mapping[str, Any]) -> dict[Value, str]:
    """An array that is passed twice is two inputs, in the order of its paths."""
    by_identity = defaultdict(list)
    for name, tree in trees.items():
        for path, leaf in _leaves(name, tree):
            by_identity[id(leaf)].append(path)
    paths = {}
    for value, array in arrays.items():
        if candidates := by_identity[id(array)]:
            paths[value] = candidates.pop(0) if len(candidates) > 1 else candidates[0]
    return paths


def _leaves(path: str, tree: Any) -> Iterator[tuple[str, Any]]:
    """A dict keeps its order, as it does in a `TracedCall`."""
    if type(tree) is dict:
        children = [((jax.tree_util.DictKey(key),), child) for key, child in tree.items()]
    else:
        children = jax.tree.leaves_with_path(tree, lambda child: child is not tree)
    for keys, child in children:
        if child is tree:
            yield path, tree
        else:
            yield from _leaves(path + jax.tree_util.keystr(keys), child)
