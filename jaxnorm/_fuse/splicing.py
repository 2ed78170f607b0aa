"""Puts each patch's call into the jaxpr, and drops what that makes dead. Nothing else changes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
from jax.extend.core import Var

from jaxnorm._core import routing
from jaxnorm._core.primitive import INLINE
from jaxnorm._fuse import equations
from jaxnorm._fuse.equations import Equation, variables
from jaxnorm._fuse.patch import Patch
from jaxnorm._fuse.replacement import fused_norm
from jaxnorm._fuse.survey import Nested, Survey

FUSED_SCOPE = "jaxnorm_fused"

_trace_call = jax.make_jaxpr(fused_norm, static_argnums=0)


def splice(jaxpr: Any, survey: Survey) -> Any:
    """`jaxpr` with the survey's patches, or the same object if there are none."""
    if not survey.count(Patch):
        return jaxpr
    key = (routing.current_route(""), routing.explaining.value)
    if key not in survey.spliced:
        survey.spliced[key] = equations.with_equations(jaxpr, _spliced(jaxpr, survey))
    return survey.spliced[key]


def _spliced(jaxpr: Any, survey: Survey) -> list[Equation]:
    bare = equations.opened(jaxpr)
    patches = [site for site in survey.sites if isinstance(site, Patch)]
    with_calls = list(_with_calls(survey.equations, patches))
    was_live = equations.live_equations(survey.equations, bare.outvars)
    is_live = equations.live_equations([new for new, _ in with_calls], bare.outvars)
    defined, remaining = {*bare.constvars, *bare.invars}, []
    for equation, original in with_calls:
        was_dead = original is not None and original not in was_live
        if equation in is_live or (was_dead and defined.issuperset(variables(equation.invars))):
            remaining.append(equation)
            defined.update(equation.outvars)
    nested = {site.anchor: site for site in survey.sites if isinstance(site, Nested)}
    whole = _with_jits_restored(remaining, survey, defined)
    return [_with_spliced_bodies(nested[e]) if e in nested else e for e in whole]


def _with_calls(
    flat: Sequence[Equation], patches: Sequence[Patch]
) -> Iterator[tuple[Equation, Equation | None]]:
    """The equations with the calls among them, each beside the one that it was."""
    before = defaultdict(list)
    for patch in patches:
        before[patch.position].append(patch)
    outputs = {variable for patch in patches for variable in patch.outputs}
    moved: set[Equation] = set()
    for position, equation in enumerate(flat):
        for patch in before[position]:
            yield from ((step, step) for step in patch.prelude)
            moved.update(patch.prelude)
            yield _call(patch), None
        if not outputs.isdisjoint(equation.outvars):  # it lives on only if it has other results
            results = [Var(v.aval) if v in outputs else v for v in equation.outvars]
            yield equation.replace(outvars=results), equation
        elif equation not in moved:
            yield equation, equation


def _with_jits_restored(
    remaining: list[Equation], survey: Survey, defined: set[Var]
) -> Iterator[Equation]:
    """An inlined `jit` whose equations all still stand together is its own equation again."""
    owner_of = dict(zip(survey.equations, survey.owners, strict=True))
    parts = defaultdict(list)
    for equation in survey.equations:
        parts[owner_of[equation]].append(equation)
    readers = defaultdict(set)
    for equation in remaining:
        for variable in variables(equation.invars):
            readers[variable].add(owner_of.get(equation))
    for owner, group in itertools.groupby(remaining, key=owner_of.get):
        run = list(group)
        if owner is not None and run == parts[owner] and defined >= set(variables(owner.invars)):
            inner = {variable for part in run for variable in part.outvars} - set(owner.outvars)
            if all(readers[variable] <= {owner} for variable in inner):
                yield owner
                continue
        yield from run


def as_requested_at(equation: Equation) -> ExitStack:
    """Selects the backend that a `use_backend` inside the function chose for this equation."""
    stack = ExitStack()
    if request := routing.request_among(equations.scopes(equation)):
        stack.enter_context(routing.requesting(request))
    return stack


def _with_spliced_bodies(site: Nested) -> Equation:
    equation = site.anchor
    if not equations.is_entered(equation) or not any(s.count(Patch) for s in site.surveys):
        return equation
    bodies = equations.bodies(equation)
    work = partial(map, splice, bodies, site.surveys)
    with as_requested_at(equation):
        spliced = equations.within(equation, lambda: list(work()))
    return equations.with_bodies(equation, dict(zip(bodies, spliced, strict=True)))


def traced_call(patch: Patch) -> Any:
    anchor = patch.anchor
    with as_requested_at(anchor) as stack, anchor.ctx.manager, jax.disable_jit(False):
        if patch.route:  # the layer keeps its backend, and has its mark for `explain` already
            stack.enter_context(routing.requesting((patch.route.requested, True)))
            stack.enter_context(routing.explaining(False))
        return _trace_call(patch.replacement, *(atom.aval for atom in patch.inputs))


def _call(patch: Patch) -> Equation:
    """One `jit` equation, which JAX inlines when it compiles the program."""
    anchor, (call,) = patch.anchor, traced_call(patch).eqns
    # A profile should still show the scope of each step, also of a neighbour.
    names = anchor.source_info.name_stack
    own = set(equations.scopes(anchor))
    others = (name for equation in patch.region for name in equations.scopes(equation))
    for name in [*dict.fromkeys(name for name in others if name not in own), FUSED_SCOPE]:
        names = names.extend(name)
    return call.replace(
        invars=list(patch.inputs),
        outvars=list(patch.outputs),
        params={**call.params, "inline": INLINE},
        source_info=anchor.source_info.replace(name_stack=names),
        ctx=anchor.ctx,
    )
