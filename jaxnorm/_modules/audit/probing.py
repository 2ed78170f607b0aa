"""Runs a layer and its replacement alone, on small random inputs, and measures the difference."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params

# From the variables' arrays and the arguments', to the result and the variables afterwards.
Function = Callable[[list[Array], list[Array]], tuple[Any, Any]]
Types = list[jax.ShapeDtypeStruct]

# Small inputs show a wrong epsilon. In float16 their squares would underflow.
_MAGNITUDES = (1e-6, 1e-4, 1e-3, 1e-2, 1.0, 100.0)
_FLOAT16_MAGNITUDES = (3e-2, 0.1, 1.0, 4.0)
_ROUNDING = {"float64": 1e-11, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
_ROWS, _WIDEST = 64, 8192


class Difference(NamedTuple):
    error: float
    fault: str | None  # why it is more than rounding


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def _smaller(original: Function, variables: Types, arguments: Types) -> Types:
    """The arguments, less as much of their sizes as the layer does not depend on."""
    rank = max((a.ndim for a in arguments), default=0)
    most = math.ceil(_ROWS ** (1 / max(rank - 1, 1)))

    def cut(a: Any, size: int) -> jax.ShapeDtypeStruct:
        shape = [most if n == size else n for n in a.shape]
        if a.shape[-1:] == (size,) and a.ndim == rank:
            shape[-1] = size if size <= _WIDEST else 64
        return jax.ShapeDtypeStruct(tuple(shape), a.dtype)

    for size in sorted({n for a in arguments for n in a.shape if n > most}):
        smaller = [cut(a, size) for a in arguments]
        if smaller != arguments:
            with suppress(Exception):  # the layer's own code, which may raise anything
                jax.eval_shape(original, variables, smaller)
                arguments = smaller
    return arguments


def _draw(like: Any, floats: Callable[..., Any]) -> Any:
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(0), like.shape)
    if like.dtype == bool:  # a mask
        return np.arange(like.size).reshape(like.shape) % 7 != 3
    is_inexact = jnp.issubdtype(like.dtype, jnp.inexact)
    return np.asarray(floats(like.shape) if is_inexact else np.ones(like.shape)).astype(like.dtype)


def _uneven(random: np.random.Generator, size: float, shape: tuple[int, ...]) -> np.ndarray:
    """Values with a mean and a long tail. Neighbours lie on opposite sides of the mean.

    Otherwise a small group could have almost no variance, which magnifies the original's rounding.
    """
    signs = (-1.0) ** sum(np.indices(shape, sparse=True))
    return size * (0.3 + signs * (0.3 + random.exponential(0.7, shape)))


def _dtypes(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield from (
            str(getattr(v.aval, "dtype", "")) for v in (*equation.invars, *equation.outvars)
        )
        for inner in jaxprs_in_params(equation.params):
            yield from _dtypes(inner)


def _with_gradients(function: Function) -> Callable[..., Any]:
    """Gives the floating-point results, variables afterwards, and gradients for all inputs."""

    def run(variables: list[Array], arguments: list[Array]) -> Any:
        inputs = dict(enumerate([*variables, *arguments]))

        def floats(tree: Any) -> list[Array]:
            return [a for a in jax.tree.leaves(tree) if isinstance(a, Array) and _is_float(a)]

        def results(moving: dict[int, Array]) -> tuple[list[Array], list[Array]]:
            arrays = list((inputs | moving).values())
            result, after = function(arrays[: len(variables)], arrays[len(variables) :])
            return floats(result), floats(after)

        moving = {i: array for i, array in inputs.items() if _is_float(array)}
        ys, pull, after = jax.vjp(results, moving, has_aux=True)
        normal = np.random.default_rng(0).standard_normal
        (grads,) = pull([np.asarray(normal(y.shape)).astype(y.dtype) for y in ys])
        return ys, after, list(grads.values())

    return jax.jit(run)


def _distance(got: Any, want: Any, inputs: list[Any]) -> float:
    """The largest difference of an array, over its length, where the original is finite."""

    def length(array: np.ndarray) -> float:
        return float(np.linalg.norm(array))

    got, want, inputs = jax.tree.map(lambda a: np.asarray(a, np.float64), (got, want, inputs))
    output = math.hypot(*(length(y[np.isfinite(y)]) for y in want[0]))
    # A gradient may cancel to nothing. Its errors are then measured against its usual size.
    usual = [0.1 * output * math.sqrt(a.size) / (length(a) or math.inf) for a in inputs]
    floors = [0.0] * (len(want[0]) + len(want[1])) + usual
    worst = 0.0
    for a, b, floor in zip(jax.tree.leaves(got), jax.tree.leaves(want), floors, strict=True):
        a, b = a[np.isfinite(b)], b[np.isfinite(b)]
        if not np.isfinite(a).all():
            return math.inf
        worst = max(worst, length(a - b) / max(length(b), floor, 1e-300))
    return worst


def compare(original: Function, ours: Function, variables: Types, arguments: Types) -> Difference:
    arguments = _smaller(original, variables, arguments)
    jaxpr, (theirs, _) = jax.make_jaxpr(original, return_shape=True)(variables, arguments)
    mine = jax.eval_shape(ours, variables, arguments)[0]
    shapes, dtypes = ([jax.tree.map(f, t) for t in (mine, theirs)] for f in (jnp.shape, _dtype))
    if shapes[0] != shapes[1]:
        return Difference(math.inf, "its result has shape {} instead of {}".format(*shapes))
    present = set(_dtypes(jaxpr.jaxpr))
    rounding = max((error for name, error in _ROUNDING.items() if name in present), default=0)

    random, run_theirs, run_ours = np.random.default_rng(1), *map(_with_gradients, (original, ours))
    stored = [_draw(v, lambda shape: random.uniform(0.5, 1.5, shape)) for v in variables]
    error, fault = 0.0, None
    for size in _FLOAT16_MAGNITUDES if "float16" in present else _MAGNITUDES:
        given = [_draw(a, partial(_uneven, random, size)) for a in arguments]
        inputs = list(filter(_is_float, [*stored, *given]))
        distance = _distance(run_ours(stored, given), run_theirs(stored, given), inputs)
        if distance > rounding:
            fault = f"it is {distance:.2g} off on inputs of size {size:g}"
        error = max(error, distance)
    if dtypes[0] != dtypes[1]:
        fault = "its result has dtype {} instead of {}".format(*dtypes)
    return Difference(error, fault)


def _dtype(array: Any) -> str:
    return str(array.dtype)
