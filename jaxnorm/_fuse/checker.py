"""Compares a patch's call with the equations that it replaces, in values and in gradients.

It runs those equations one by one in float64, and knows nothing of what they add up to. So a fault
in the matcher's algebra cannot hide by being made here too.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal, Var

from jaxnorm._fuse import equations
from jaxnorm._fuse.equations import Equation, type_of
from jaxnorm._fuse.patch import Patch, Region
from jaxnorm._fuse.replacement import on_plain_arrays

_IDENTITIES = ("pvary", "sharding_constraint", "jaxnorm_mark", "reduce_precision")
_SUMS = ("reduce_sum", "dot_general", "psum", "psum_invariant")
_HUGE = 1e15


def _as_written(function: Callable[..., Any]) -> Callable[..., Any]:
    """XLA would turn some products with a mask into a `where`, which hides NaN."""
    return jax.jit(function, compiler_options={"xla_disable_hlo_passes": "algsimp"})


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _widened(array: Any) -> Array:
    return jnp.asarray(array, jnp.float64 if _is_float(jnp.result_type(array)) else None)


def _sum_across(array: Array, axes: Any, axis_index_groups: Any = None) -> Array:
    """`lax.psum`, with the groups that it lacks under `vmap`."""
    if axis_index_groups is None:
        return lax.psum(array, axes)
    group_of = {shard: group for group in axis_index_groups for shard in group}
    members = jnp.array([group_of[shard] for shard in sorted(group_of)])[lax.axis_index(axes)]
    return lax.all_gather(array, axes)[members].sum(0)


def _off_the_mesh(equation: Equation, operands: list[Array], **changes: Any) -> list[Array]:
    name, params = equations.name_of(equation), equation.params
    if name in _IDENTITIES:
        return operands
    if name in ("psum", "psum_invariant"):
        return [_sum_across(array, **params) for array in operands]
    if name in equations.WITH_OWN_JVP:  # its body is typed, and a region has no other such rule
        return [jax.nn.relu(*operands)]
    unsharded = dict.fromkeys(params.keys() & {"sharding", "out_sharding"})
    return equations.bind(equation, operands, **unsharded, **changes)


def _in_float64(equation: Equation, operands: list[Array]) -> list[Array]:
    if equations.kind_of(equation) == "norm":  # one of our own layers, which is its own definition
        operands = [
            a.astype(type_of(v).dtype) for a, v in zip(operands, equation.invars, strict=True)
        ]
    changes = {
        option: np.dtype(np.float64)
        for option in ("new_dtype", "preferred_element_type")
        if equation.params.get(option) is not None and _is_float(equation.params[option])
    }
    return _off_the_mesh(equation, operands, **changes)


class Results(NamedTuple):
    values: list[np.ndarray]
    gradients: list[np.ndarray]  # of the inputs that are floats


class Errors(NamedTuple):
    """Relative to the largest entry of each array. Infinite for a wrong NaN or infinity."""

    value: float
    gradient: float


class Checker:
    """`inputs` are the variables that the region reads. Each needs an array, in that order.

    A norm across devices runs under `vmap`, so each array has a leading axis for each of `shards`.
    """

    def __init__(
        self,
        patch: Region,
        shards: Mapping[Hashable, int],
        compile: Callable[..., Any] = _as_written,
    ) -> None:
        self.patch, self.shards = patch, shards
        made = {variable for equation in patch.region for variable in equation.outvars}
        read = (v for equation in patch.region for v in equations.variables(equation.invars))
        free = (patch.twins.get(v, v) for v in read if v not in made and v not in patch.numbers)
        self.inputs = [variable for variable in dict.fromkeys(free) if variable not in made]
        self._exact = compile(partial(self._with_gradients, self._region))
        self._fused = compile(partial(self._with_gradients, self._call))
        self._written = compile(partial(self._with_gradients, self._in_own_dtypes))

    def _read(self, known: Mapping[Var, Array], atom: Any) -> Array:
        if isinstance(atom, Literal):
            return jnp.asarray(atom.val, type_of(atom).dtype)
        if atom in self.patch.numbers:
            return jnp.full(atom.aval.shape, self.patch.numbers[atom], atom.aval.dtype)
        return known[atom] if atom in known else known[self.patch.twins[atom]]

    def _call(self, arrays: Sequence[Array]) -> list[Array]:
        assert isinstance(self.patch, Patch)
        known = dict(zip(self.inputs, arrays, strict=True))
        read = partial(self._read, known)
        staying = equations.live_equations(self.patch.region, self.patch.inputs)
        for equation in filter(staying.__contains__, self.patch.region):
            results = _off_the_mesh(equation, list(map(read, equation.invars)))
            known.update(zip(equation.outvars, results, strict=True))
        return on_plain_arrays(self.patch.replacement, list(map(read, self.patch.inputs)))

    def _in_own_dtypes(self, arrays: Sequence[Array]) -> list[Array]:
        known = dict(zip(self.inputs, arrays, strict=True))
        for equation in self.patch.region:
            operands = [self._read(known, atom) for atom in equation.invars]
            rounds = equation.primitive.name == "reduce_precision"
            results = (equations.bind if rounds else _off_the_mesh)(equation, operands)
            known.update(zip(equation.outvars, results, strict=True))
        return [known[variable] for variable in self.patch.outputs]

    def _region(self, arrays: Sequence[Array], largest_sum: Array) -> list[Array]:
        """A sum that is larger than `largest_sum` becomes NaN."""
        known = dict(zip(self.inputs, arrays, strict=True))
        for equation in self.patch.region:
            operands = [_widened(self._read(known, atom)) for atom in equation.invars]
            results = _in_float64(equation, operands)
            if equation.primitive.name in _SUMS and _is_float(results[0].dtype):
                results = [a * jnp.where(jnp.abs(a) > largest_sum, np.nan, 1) for a in results]
            known.update(zip(equation.outvars, results, strict=True))
        return [_widened(known[variable]) for variable in self.patch.outputs]

    def _with_gradients(
        self, run: Callable[..., list[Array]], arrays: list[Array], cotangents: Any, *options: Any
    ) -> Any:
        places = self.differentiable()

        def function(moving: list[Array]) -> list[Array]:
            changed = dict(enumerate(arrays)) | dict(zip(places, moving, strict=True))
            mapped = lambda arrays: run(arrays, *options)  # noqa: E731
            for name in reversed(list(self.shards)):
                mapped = jax.vmap(mapped, axis_name=name)
            return mapped(list(changed.values()))

        values, pullback = jax.vjp(function, [arrays[i] for i in places])
        return values, pullback(cotangents)[0]

    def differentiable(self) -> list[int]:
        kinds = [_is_float(type_of(v).dtype) and v not in self.patch.masks for v in self.inputs]
        return [i for i, is_differentiable in enumerate(kinds) if is_differentiable]

    def exact(self, arrays: Any, cotangents: Any, largest_sum: float = np.inf) -> Results:
        wide = jax.tree.map(_as_float64, (list(arrays), list(cotangents)))
        with jax.enable_x64():
            return Results(*jax.device_get(self._exact(*wide, np.float64(largest_sum))))

    def fused(self, arrays: Any, cotangents: Any) -> Results:
        return Results(*jax.device_get(self._fused(list(arrays), list(cotangents))))

    def written(self, arrays: Any, cotangents: Any) -> Results:
        return Results(*jax.device_get(self._written(list(arrays), list(cotangents))))

    def errors(self, arrays: Sequence[Any], cotangents: Sequence[Any], floor: float = 0) -> Errors:
        """How far the call is from the region. Entries below `floor` may err as much as it may.

        It lets pass what `fuse` allows itself: anything in place of a gradient that is not finite,
        NaN where a sum overflows, and an infinity where infinities cancelled.
        """
        got, want = self.fused(arrays, cotangents), self.exact(arrays, cotangents)
        # Rounding can move a value across the kink of a ReLU, where the gradient jumps.
        is_across = (got.values[0] == 0) != (want.values[0] == 0)
        if is_across.any():
            dy, *others = cotangents
            cotangents = [np.where(is_across, np.zeros_like(dy), dy), *others]
            got, want = self.fused(arrays, cotangents), self.exact(arrays, cotangents)
        is_double = any(array.dtype == np.float64 for array in got.values)
        spoiled = self.exact(arrays, cotangents, float(np.finfo("f8" if is_double else "f4").max))

        sizes = np.abs(np.concatenate([np.asarray(array, float).ravel() for array in arrays]))
        largest, has_infinity = sizes[np.isfinite(sizes)].max(initial=1), np.isinf(sizes).any()
        floors = floor, floor * largest
        values = zip(got.values, want.values, spoiled.values, strict=True)
        value = max(_value_error(*triple, has_infinity, floors) for triple in values)
        if largest >= _HUGE:  # where such terms cancel, not even float64 leaves the ordinary ones
            floors = floor * largest, floor * largest
        gradients = zip(got.gradients, want.gradients, spoiled.gradients, strict=True)
        return Errors(value, max((_gradient_error(*t, floors) for t in gradients), default=0.0))


Floors = tuple[float, float]  # for ordinary entries, and for huge ones


def _value_error(got: Any, want: Any, spoiled: Any, has_infinity: bool, floors: Floors) -> float:
    """`spoiled` is what `want` becomes if each sum that overflows is NaN."""
    want = _in_range(want, got.dtype)
    has_overflowed = np.isnan(spoiled) & ~np.isnan(want) & ~np.isfinite(got)
    has_cancelled = np.isnan(want) & np.isinf(got) & has_infinity
    return _error(got, want, has_overflowed | has_cancelled, floors)


def _gradient_error(got: Any, want: Any, spoiled: Any, floors: Floors) -> float:
    is_excused = ~np.isfinite(_in_range(want, got.dtype)) | (spoiled != want)
    return _error(got, want, is_excused, floors)


def _as_float64(array: Any) -> np.ndarray:
    return np.asarray(array, np.float64 if _is_float(array.dtype) else None)


def _in_range(exact: np.ndarray, dtype: Any) -> np.ndarray:
    return np.where(np.abs(exact) > float(jnp.finfo(dtype).max), np.copysign(np.inf, exact), exact)


def _error(got: Any, want: Any, is_excused: Any, floors: Floors) -> float:
    """Ordinary entries and huge ones are compared apart, each with their own floor."""
    got, want = _as_float64(got)[~is_excused], want[~is_excused]
    is_finite = np.isfinite(want) & np.isfinite(got)
    if not np.array_equal(got[~is_finite], want[~is_finite], equal_nan=True):
        return np.inf
    got, want, worst = got[is_finite], want[is_finite], 0.0
    for part, floor in zip((np.abs(want) < _HUGE, np.abs(want) >= _HUGE), floors, strict=True):
        size = np.abs(want[part]).max(initial=max(floor, np.finfo(float).tiny))
        worst = max(worst, np.abs(got[part] - want[part]).max(initial=0) / size)
    return float(worst)
