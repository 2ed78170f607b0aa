"""Helpers that test files share."""

import jax
import jax.numpy as jnp
import numpy as np

BACKENDS = ["cpu", "xla", "autodiff"]

# The error allowed in one result, relative to its largest value.
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}


def draw(seed, shape, dtype="float32", mean=0.0, spread=1.0):
    values = np.random.default_rng(seed).standard_normal(shape) * spread + mean
    return jnp.asarray(np.asarray(values).astype(jnp.dtype(dtype)))


def assert_close(actual, expected, tolerance=None, floor=0.0):
    """Compares pytrees, each array relative to its largest expected value, or to `floor`."""
    pairs = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, got), want in pairs:
        got, want = np.asarray(got), np.asarray(want)
        where = jax.tree_util.keystr(path)
        assert got.shape == want.shape, where
        relative = TOLERANCE.get(got.dtype.name, 0) if tolerance is None else tolerance
        wide = np.complex128 if np.iscomplexobj(want) else np.float64
        got, want = got.astype(wide), want.astype(wide)
        allowed = relative * np.abs(want).max(initial=floor)
        np.testing.assert_allclose(got, want, rtol=0, atol=allowed, equal_nan=False, err_msg=where)


def with_grads(function, dy, *args):
    """The result of `function(*args)` and then the gradient for each argument, in one program."""

    def both(dy, *args):
        y, pull = jax.vjp(function, *args)
        return y, *pull(dy)

    return jax.jit(both)(dy, *args)


def quick_jit(function, **options):
    """For large programs on tiny arrays, where LLVM's optimizer would take most of the time."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0}, **options)
