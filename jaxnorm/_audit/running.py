"""Runs a program one equation at a time, to hand out the real inputs of its norms."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, Var

from jaxnorm._audit.flow import in_order, scan_counts
from jaxnorm._fuse import equations
from jaxnorm._fuse.equations import Equation
from jaxnorm._fuse.survey import Around, Nested, Survey


class Tap(NamedTuple):
    """Asks for the values of some variables, each time that an equation has run."""

    around: Around
    equation: Equation
    variables: Sequence[Var]


# It gets the index of a tap, the mesh's axes, and arrays that have those as their leading axes.
Receiver = Callable[[int, Mapping[Hashable, int], list[Any]], None]
Body = Callable[[Sequence[Any]], list[Any]]


def run(
    jaxpr: Any,
    found: Survey,
    taps: Sequence[Tap],
    receive: Receiver,
    around: Around,
    arrays: Sequence[Any],
) -> list[Any]:
    bare = equations.opened(jaxpr)
    known = dict(zip(bare.invars, arrays, strict=True))
    for variable, constant in zip(bare.constvars, getattr(jaxpr, "consts", ()), strict=True):
        is_mutable = isinstance(constant, jax.Ref)
        known[variable] = jax.new_ref(constant[...]) if is_mutable else constant
    steps = list(in_order(found))
    here: dict[Equation, list[int]] = {equation: [] for equation, _ in steps}
    for i, tap in enumerate(taps):
        if tap.around == around and tap.equation in here:
            here[tap.equation].append(i)

    def needs(equation: Equation) -> list[Var]:
        tapped = (variable for i in here[equation] for variable in taps[i].variables)
        return [*equations.variables(equation.invars), *tapped]

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    last_use: dict[Var, Equation | None] = {v: e for e, _ in steps for v in needs(e)}
    last_use |= dict.fromkeys(equations.variables(bare.outvars))
    for equation, site in steps:
        operands, inside = list(map(read, equation.invars)), (*around, equation)
        if equations.may_donate(equation):
            operands = jax.tree.map(jnp.copy, operands)
        with equation.ctx.manager:
            if site and any(tap.around[: len(inside)] == inside for tap in taps):
                results = _run_nested(site, taps, receive, inside, operands)
            else:
                results = equations.bind(equation, operands)
        known.update(zip(equation.outvars, results, strict=True))
        for i in here[equation]:
            receive(i, {}, list(map(read, taps[i].variables)))
        for variable in needs(equation):
            if last_use[variable] is equation:
                known.pop(variable, None)
    return list(map(read, bare.outvars))


def _run_nested(
    site: Nested, taps: Sequence[Tap], receive: Receiver, around: Around, operands: list[Any]
) -> list[Any]:
    equation, name = site.anchor, equations.name_of(site.anchor)
    pairs = list(zip(equations.bodies(equation), site.surveys, strict=True))
    if name == "shard_map":
        return _shard_map(equation, partial(run, *pairs[0], taps), receive, around, operands)
    bodies = [partial(run, body, found, taps, receive, around) for body, found in pairs]
    if equations.is_call(equation) or name in equations.WITH_OWN_DERIVATIVE:
        return bodies[0](operands)
    if name in equations.SCANS and equation.params.get("length"):
        return _scan(equation, bodies[0], operands)
    # Within a `shard_map` the values are tracers, which cannot choose a branch.
    if not any(equations.name_of(outer) == "shard_map" for outer in around):
        if name == "cond":
            return bodies[int(operands[0])](operands[1:])
        if name == "while" and not equation.params["cond_jaxpr"].out_avals[0].shape:
            return _while(equation, dict(zip((b for b, _ in pairs), bodies, strict=True)), operands)
    return equations.bind(equation, operands)


def _scan(equation: Equation, body: Body, operands: list[Any]) -> list[Any]:
    first, count = scan_counts(equation)
    constants, carry = operands[:first], operands[first : first + count]
    order = -1 if equation.params["reverse"] else 1
    rows = []
    for i in range(equation.params["length"])[::order]:
        results = body([*constants, *carry, *(stack[i] for stack in operands[first + count :])])
        carry = results[:count]
        rows.append(results[count:])
    return [*carry, *(jnp.stack(column) for column in zip(*rows[::order], strict=True))]


def _while(equation: Equation, bodies: Mapping[Any, Body], operands: list[Any]) -> list[Any]:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = operands[second:]
    while bodies[params["cond_jaxpr"]]([*operands[:first], *carry])[0]:
        carry = bodies[params["body_jaxpr"]]([*operands[first:second], *carry])
    return carry


def _shard_map(
    equation: Equation,
    body: Callable[..., list[Any]],
    receive: Receiver,
    around: Around,
    operands: list[Any],
) -> list[Any]:
    """The tapped values leave it as further results, with a leading axis for each mesh axis."""
    params, received = equation.params, []
    mesh = params["mesh"]
    shards = {name: n for name, n in mesh.shape.items() if name in params["newly_manual_axes"]}

    def on_each_shard(*arrays: Any) -> Any:
        tapped = []

        def collect(index: int, inner: Mapping[Hashable, int], arrays: list[Any]) -> None:
            received.append((index, shards | dict(inner)))
            tapped.append([jnp.expand_dims(array, range(len(shards))) for array in arrays])

        return tuple(body(collect, around, arrays)), tapped

    mapped = jax.shard_map(
        on_each_shard,
        mesh=mesh,
        in_specs=tuple(params["in_specs"]),
        out_specs=(tuple(params["out_specs"]), jax.P(*shards)),
        axis_names=set(shards),
        check_vma=params["check_vma"],
    )
    results, tapped = jax.jit(mapped)(*operands)
    for (index, axes), arrays in zip(received, tapped, strict=True):
        receive(index, axes, arrays)
    return list(results)
