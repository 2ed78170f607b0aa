"""Compares a function under `fuse` with the original."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from support import assert_close, draw

import jaxnorm


def found(function, *args, **kwargs):
    rows = jaxnorm.audit(function, *args, **kwargs).rows
    return [[row.layer, *row.neighbours] if row.status == "fused" else row.reason for row in rows]


def with_gradients(function):
    """The results, and every argument's gradient of a loss that weighs all of them unevenly."""

    def loss(args):
        results = function(*args)
        leaves = [a.astype(float).ravel() for a in jax.tree.leaves(results)]
        return sum(a @ jnp.cos(jnp.arange(a.size) + 0.5) for a in leaves), results

    return jax.jit(lambda *args: jax.grad(loss, has_aux=True)(args)[::-1])


def assert_same(function, *args, fused=None, tolerance=None):
    got = with_gradients(fused or jaxnorm.fuse(function))(*args)
    assert_close(got, with_gradients(function)(*args), tolerance, floor=1)


def assert_same_everywhere(function, *args):
    """With NaN and infinities in the same places. A gradient that was not finite may be now."""
    (values, grads), (exact_values, exact_grads) = (
        with_gradients(f)(*args) for f in (jaxnorm.fuse(function), function)
    )
    for got, want in zip(*map(jax.tree.leaves, (values, exact_values)), strict=True):
        np.testing.assert_allclose(got, want, 2e-5, 2e-5)
    for got, want in zip(*map(jax.tree.leaves, (grads, exact_grads)), strict=True):
        is_finite = np.isfinite(want)
        np.testing.assert_allclose(
            np.asarray(got)[is_finite], np.asarray(want)[is_finite], 1e-4, 1e-4
        )


def backends_of(function, *args):
    return [choice.backend for choice in jaxnorm.explain(jaxnorm.fuse(function), *args)]


@contextmanager
def compilations():
    """Yields a list that gains an entry for each program that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def _flat(tree):
    leaves = [a for a in jax.tree.leaves(tree) if jnp.issubdtype(a.dtype, jnp.floating)]
    return np.concatenate([np.float64(a).ravel() for a in leaves] or [np.ones(1)])


def assert_agrees(build, x):
    """`build(dtype)` gives parameters and a function of them and `x`. Returns its number of norms.

    Rounding to bfloat16 moves either version by its own amount, so both are held to float32's.
    """
    distances = {}
    for dtype in ("float32", "bfloat16"):
        params, apply = build(dtype)
        leaves, structure = jax.tree.flatten(params)
        noise = [draw(i, a.shape, spread=0.05) for i, a in enumerate(leaves)]
        moved = [
            (a + n).astype("bfloat16").astype(a.dtype) for a, n in zip(leaves, noise, strict=True)
        ]
        args = structure.unflatten(moved), x.astype("bfloat16").astype(dtype)
        report = jaxnorm.audit(apply, *args)
        print(report)
        assert {row.status for row in report.rows} == {"fused"}
        ours, theirs = (with_gradients(f)(*args) for f in (jaxnorm.fuse(apply), apply))
        assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
        if dtype == "float32":
            exact = list(map(_flat, theirs))
        for name, results in (("ours", ours), ("theirs", theirs)):
            pairs = zip(map(_flat, results), exact, strict=True)
            distances[dtype, name] = np.array(
                [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]
            )
    print(distances)
    assert all(distances["float32", "ours"] < 2e-5)
    assert all(distances["bfloat16", "ours"] < 1.25 * distances["bfloat16", "theirs"] + 2**-8)
    return len(report.rows)
