"""Finds the patches of a jaxpr and of the bodies in it, and what is kept."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax

from jaxnorm._fuse import equations, roots
from jaxnorm._fuse.equations import Equation
from jaxnorm._fuse.graph import Graph, Step
from jaxnorm._fuse.layouts import Mismatch
from jaxnorm._fuse.matching import match, own_layer
from jaxnorm._fuse.patch import Patch
from jaxnorm._fuse.placing import Placer

Numbers = tuple[float | None, ...]  # for each input, its value if that is a known constant


class Kept(NamedTuple):
    """The root of what looks like a norm, or a layer of ours that has no `reason` to change."""

    anchor: Equation
    reason: str | None


class Nested(NamedTuple):
    """An equation with bodies, and the survey of each."""

    anchor: Equation
    surveys: tuple["Survey", ...]


Site = Patch | Kept | Nested
Around = tuple[Equation, ...]  # the equations whose bodies something lies in, outermost first


@dataclass(frozen=True, eq=False)
class Survey:
    """It does not refer to its jaxpr, so a cache can let both go together."""

    sites: Sequence[Site]  # in the order of the program
    equations: Sequence[Equation]  # with the small `jit`s inlined
    owners: Sequence[Equation]  # for each of those, the jaxpr's own that it came from
    spliced: dict[Any, Any] = field(default_factory=dict)  # by backend, for JAX's caches to hit

    def walk(self) -> Iterator[Site]:
        """Its sites, and those of the bodies that may change."""
        for site in self.sites:
            yield site
            if isinstance(site, Nested) and equations.is_entered(site.anchor):
                for inner in site.surveys:
                    yield from inner.walk()

    def count(self, kind: type) -> int:
        return sum(isinstance(site, kind) for site in self.walk())


def survey(jaxpr: Any, numbers: Numbers = ()) -> Survey:
    with Graph(jaxpr, numbers) as graph:
        placer = Placer(graph)
        sites = {step.index: _site(graph, placer, step) for step in graph.steps}
        found = {index: site for index, site in sites.items() if site is not None}
        found = _with_whole_jits(graph, found)
        return Survey([found[index] for index in sorted(found)], graph.equations, graph.owners)


def _site(graph: Graph, placer: Placer, step: Step) -> Site | None:
    if step.kind == "norm":
        is_open = not equations.went_through(step.equation, "jvp")
        return (is_open and placer.patch(own_layer(graph, step))) or Kept(step.equation, None)
    if step.name == "jaxnorm_across_vmap":
        return Kept(step.equation, None)
    if equations.bodies(step.equation):
        return _nested(graph, step.equation)
    if squared := roots.squared_value(step):
        try:
            norm = match(graph, step, squared)
            return None if norm.result.step in placer.taken else placer.patch(norm)
        except Mismatch as mismatch:
            return Kept(step.equation, str(mismatch))
    return None


def _with_whole_jits(graph: Graph, sites: dict[int, Site]) -> dict[int, Site]:
    """Where a small `jit` holds its norms whole, they are patched in its body, so that it stays."""
    owner_of = dict(zip(graph.equations, graph.owners, strict=True))
    held: defaultdict[Equation, list[int]] = defaultdict(list)
    crossed = set()
    for index, site in sites.items():
        if isinstance(site, Patch):
            owners = {owner_of[equation] for equation in (*site.region, *site.prelude)}
            if len(owners) > 1:
                crossed |= owners
            elif site.anchor is not graph.owners[index]:
                held[graph.owners[index]].append(index)
    whole = {}
    for jit in held.keys() - crossed:
        nested = _nested(graph, jit)
        if nested.surveys[0].count(Patch) >= len(held[jit]):  # the body knows less of its masks
            whole[jit] = nested
    others = {i: site for i, site in sites.items() if graph.owners[i] not in whole}
    return others | {held[jit][0]: nested for jit, nested in whole.items()}


def _nested(graph: Graph, equation: Equation) -> Nested:
    numbers: Numbers = ()
    if equations.is_call(equation):
        numbers = tuple(graph.read(atom).number for atom in equation.invars)
    bodies = equations.bodies(equation)
    work = partial(map, partial(_survey_of_body, numbers=numbers), bodies)
    return Nested(equation, equations.within(equation, lambda: tuple(work())))


@dataclass
class _Known:
    """What has been found out about one body."""

    surveys: dict[Any, Survey] = field(default_factory=dict)
    needed: dict[Any, list[bool]] = field(default_factory=dict)  # by which inputs are constants


_known: weakref.WeakKeyDictionary[Any, dict[bool, _Known]] = weakref.WeakKeyDictionary()


def _survey_of_body(jaxpr: Any, numbers: Numbers) -> Survey:
    """Uses only the constants that a norm needs, such as an epsilon.

    The body is then the same for every value of the others, and is not compiled again for each.
    """
    known = _known.setdefault(jaxpr, {}).setdefault(jax.enable_x64.value, _Known())

    def with_only(used: Sequence[bool]) -> Survey:
        given = tuple(n if is_used else None for n, is_used in zip(numbers, used, strict=True))
        key = repr(given) if any(used) else ""  # NaN is not equal to itself
        if key not in known.surveys:
            known.surveys[key] = survey(jaxpr, given)
        return known.surveys[key]

    constants = tuple(number is not None for number in numbers)
    if constants not in known.needed:
        needed = [False] * len(numbers)
        if any(constants) and with_only(needed).count(Kept):
            needed = list(constants)
            most = with_only(needed).count(Patch)
            for i in range(len(needed)):
                needed[i] = False
                needed[i] = constants[i] and with_only(needed).count(Patch) < most
        known.needed[constants] = needed
    return with_only(known.needed[constants])
