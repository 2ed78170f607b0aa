"""Gives the checker every patch that is spliced, and sees that nothing else changes."""

import math
import re
from contextlib import contextmanager
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnorm._core import routing
from jaxnorm._fuse import equations, splicing
from jaxnorm._fuse.checker import Checker
from jaxnorm._fuse.patch import Patch
from jaxnorm._fuse.survey import Nested

TOLERANCE = {"float64": 2e-6, "float32": 1e-4, "float16": 8e-3, "bfloat16": 5e-2}
SPECIAL = [np.nan, np.inf, -np.inf, 1e30]
LARGEST = 2**22  # values; the larger norms are only compiled for a GPU, and never run
_checked = set()


def concrete(shape):
    """Every symbol stands for 3."""
    sizes = (re.sub(r"\b[a-z]\b", "3", str(n)).replace("^", "**") for n in shape)
    return tuple(
        eval(n, {"floordiv": lambda a, b: a // b, "mod": lambda a, b: a % b}) for n in sizes
    )


def through_export(types):
    """Stands in for `jax.jit`, for a function whose first arguments have these symbolic types."""

    def compile(function):
        exported = []

        def call(*args):
            leaves, structure = jax.tree.flatten(args)
            shapes = [t.shape for t in types] + [()] * (len(leaves) - len(types))
            specs = [jax.ShapeDtypeStruct(s, a.dtype) for s, a in zip(shapes, leaves, strict=True)]
            if not exported:
                exported.append(jax.export.export(jax.jit(function))(*structure.unflatten(specs)))
            return exported[0].call(*args)

        return call

    return compile


def datasets(checker, rng):
    """Ordinary data, zeros, an empty mask, and then each special value in each input."""
    patch, lead = checker.patch, tuple(checker.shards.values())
    is_mask = [v.aval.dtype == bool or v in patch.masks for v in checker.inputs]
    scales = [patch.inputs[f.place] for term in patch.replacement.scale for f in term]
    scales = {patch.twins.get(v, v) for v in equations.variables(scales)}

    def draw(variable, is_mask):
        shape = lead + concrete(variable.aval.shape)
        values = rng.random(shape) < 0.7 if is_mask else rng.normal(0.3, 1, shape)
        return np.asarray(values).astype(variable.aval.dtype)

    ordinary = list(map(draw, checker.inputs, is_mask))
    yield "ordinary", ordinary
    for i, (variable, array) in enumerate(zip(checker.inputs, ordinary, strict=True)):
        changed = {"zeros": np.zeros_like(array)}
        if not is_mask[i] and jnp.issubdtype(array.dtype, jnp.floating):
            # The manual excepts an infinite scale, and at 1e30 even float64 loses x * g - mean * g.
            for value in [np.nan, 1e3] if variable in scales else SPECIAL:
                spoiled = changed[value] = array.copy()
                spoiled.flat[rng.integers(array.size, size=1 + array.size // 64)] = value
        for name, array in changed.items():
            yield f"{name} in input {i}", [*ordinary[:i], array, *ordinary[i + 1 :]]


def check_patch(patch, shards):
    types = [v.aval for v in patch.outputs]
    checker = Checker(patch, shards)
    if patch.replacement.symbols.symbols:
        checker = Checker(patch, shards, through_export([v.aval for v in checker.inputs] + types))
    rng, lead = np.random.default_rng(0), tuple(shards.values())
    cotangents = [rng.normal(size=lead + concrete(t.shape)).astype(t.dtype) for t in types]
    dtypes = {v.aval.dtype.name for v in [*checker.inputs, *patch.outputs]}
    tolerance = max(TOLERANCE.get(name, 0.2 * name.startswith("float8")) for name in dtypes)
    with np.errstate(all="ignore"):
        for name, arrays in datasets(checker, rng):
            errors = checker.errors(arrays, cotangents, floor=1)
            assert max(errors) < tolerance, f"{name}: {errors} for {patch.replacement}"


def _signature(patch):
    """Patches that are alike need only one check."""
    names = {}

    def name(atom):
        return repr(atom.val) if hasattr(atom, "val") else names.setdefault(atom, len(names))

    steps = [(e.primitive, *map(name, e.invars), *map(name, e.outvars)) for e in patch.region]
    return patch.replacement, *steps, *map(name, patch.inputs), *patch.numbers.values()


def assert_only_patched(jaxpr, found, spliced):
    """Each equation is the same object, in the same order, unless it is part of a norm."""
    patches = [site for site in found.sites if isinstance(site, Patch)]
    holders = [s.anchor for s in found.sites if isinstance(s, Nested)]
    holders = list(filter(equations.is_entered, holders))
    with_new_bodies = {tuple(e.outvars): e for e in holders}
    ours = {e for patch in patches for e in (*patch.region, *patch.prelude)}
    # What only made constants for a region goes with it, as does dead code that read it.
    live = equations.live_equations(found.equations, equations.opened(jaxpr).outvars)
    constants = {v for patch in patches for v in (*patch.numbers, *patch.twins)}
    for equation in reversed(found.equations):
        if not constants.isdisjoint(equation.outvars):
            ours.add(equation)
            constants.update(equations.variables(equation.invars))
    gone = {v for e in ours for v in e.outvars}
    for equation in found.equations:
        if equation not in live and not gone.isdisjoint(equations.variables(equation.invars)):
            ours.add(equation)
            gone.update(equation.outvars)
    owner_of = dict(zip(found.equations, found.owners, strict=True))
    touched = {owner_of[e] for e in ours if e in owner_of} - set(holders)
    expected = [e for e in equations.opened(jaxpr).eqns if e not in touched]
    remaining = [with_new_bodies.get(tuple(e.outvars), e) for e in spliced]
    assert [e for e in remaining if e in set(expected)] == expected
    calls = [e for e in remaining if e not in owner_of and e not in found.owners]
    # One norm's region can hold all of another's, which then needs no call.
    assert bool(patches) <= sum(e.params.get("name") == "fused_norm" for e in calls) <= len(patches)
    assert all(e.params.get("name") == "fused_norm" or e.primitive.multiple_results for e in calls)


@contextmanager
def checking_patches():
    """Yields the list of the patches that have been spliced, and checks them on the way out."""
    made, settings = [], []
    splice, make_call = splicing._spliced, splicing._call

    def spliced(jaxpr, found):
        result = splice(jaxpr, found)
        assert_only_patched(jaxpr, found, result)
        return result

    def call(patch):
        shards = {name: lax.axis_size(name) for name in patch.replacement.axis_name or ()}
        made.append(patch)
        settings.append((shards, routing.requesting.value, jax.config.jax_enable_x64))
        return make_call(patch)

    with mock.patch.multiple(splicing, _spliced=spliced, _call=call):
        yield made
    for patch, (shards, request, x64) in zip(made, settings, strict=True):
        if math.prod(concrete(patch.outputs[0].aval.shape)) > LARGEST:
            continue
        if (signature := (_signature(patch), request)) not in _checked:
            with routing.requesting(request), jax.enable_x64(x64):
                check_patch(patch, shards)
            _checked.add(signature)
