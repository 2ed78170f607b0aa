"""Across float32's range, a result is right. Only where its terms overflow may it be not finite."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from support import TOLERANCE, allowed_error, assert_close, draw, with_grads

import jaxnorm
from jaxnorm._backends.spec import Spec

pytestmark = pytest.mark.pairwise(most=3)

SHAPE = (4, 6, 16)
EPSILON = 1e-5
LRN = dict(size=(2, 2), k=2.0, alpha=1e-4, beta=0.75, axis=-1)


def batch(function, x, scale, bias, **options):
    stats = jaxnorm.init_stats(scale.shape)
    return function(x, scale, bias, stats, training=True, **options)[0]


def exactly(reduced, **options):
    return partial(reference.normalize, reduced=reduced, features=[2], epsilon=EPSILON, **options)


def lrn(**options):
    def exact(x, scale, bias, dy):
        return *reference.local_response_norm(x, dy, **LRN | options), 0 * scale, 0 * bias

    return lambda x, *_: jaxnorm.local_response_norm(x, **LRN | options), exact


def channels_first(x, *parameters):
    y = jaxnorm.layer_norm(x.swapaxes(1, 2), *parameters, axis=1, epsilon=EPSILON)
    return y.swapaxes(1, 2)


# Ours as f(x, scale, bias), and y and the gradients in float64 as f(x, scale, bias, dy).
LAYERS = {
    "layer": (partial(jaxnorm.layer_norm, epsilon=EPSILON), exactly([2])),
    "layer-first": (channels_first, exactly([2])),
    "rms": (
        lambda x, scale, bias: jaxnorm.rms_norm(x, scale, bias=bias, epsilon=EPSILON),
        exactly([2], center=False),
    ),
    "batch": (
        partial(batch, jaxnorm.batch_norm, activation="relu"),
        exactly([0, 1], activation="relu"),
    ),
    "renorm": (partial(batch, jaxnorm.batch_renorm, rmax=1, dmax=0), exactly([0, 1])),
    "group": (
        partial(jaxnorm.group_norm, num_groups=2, epsilon=EPSILON, activation="silu"),
        partial(reference.group_norm, groups=2, axis=-1, epsilon=EPSILON, activation="silu"),
    ),
    "instance": (partial(jaxnorm.instance_norm, epsilon=EPSILON), exactly([1])),
    "lrn": lrn(),
    "lrn-wide": lrn(size=(9, 9)),
    "lrn-k0": lrn(k=0.0, alpha=1.0, beta=0.6, axis=1),
}
every_layer = pytest.mark.parametrize("name", LAYERS)
SCALE, BIAS = draw(2, SHAPE[-1], mean=1.0, spread=0.2), draw(3, SHAPE[-1])


def stays_in_range(name, x, dy):
    """Whether float32 holds every term of the layer's formulas, and so the result must be finite.

    The sum of squares is taken about some value of `x`, over at most 48 values. The other terms of
    a norm are at most `dy / sqrt(epsilon)`, which is in range throughout the sweep. Without `k`,
    nothing bounds LRN's term `dy * x * u ** (-beta - 1)` as `x` shrinks.
    """
    x, dy = np.abs(reference.wide(x)), np.abs(reference.wide(dy))
    terms = [48 * (2 * x.max()) ** 2]
    if name == "lrn-k0":
        least_u = np.lib.stride_tricks.sliding_window_view(x * x, 3, axis=1).sum(-1).min()
        terms.append(5 * dy.max() * least_u ** (0.5 - 0.6 - 1))
    return max(terms) < np.finfo(np.float32).max


def assert_right_or_visible(results, exact, dtype, *, ordinary, finite):
    dtypes = [dtype, dtype, "float32", "float32"]
    if ordinary:
        return assert_close(results, exact, dtype=dtypes)
    limits = np.finfo(np.float32)
    for got, want, dtype in zip(results, exact, dtypes, strict=True):
        assert got.dtype == dtype
        got, want = reference.wide(got), reference.wide(want)
        assert not finite or np.all(np.isfinite(got))
        # Each term below the smallest normal number is flushed to zero.
        allowed = allowed_error(want, TOLERANCE[dtype]) + 4 * float(limits.tiny)
        is_wrong = np.isfinite(got) & (np.abs(got - want) > allowed)
        assert not np.any(is_wrong), (got[is_wrong], want[is_wrong])


def sweep(seed, dtype):
    """`x`, `dy`, and whether their magnitudes are ordinary."""
    rng = np.random.default_rng(seed)
    powers = [-15, -9, -3, 0, 4, 8, 13, 16, 18, 19, 22, 30]
    for pair in itertools.product(powers, repeat=2):
        x, dy = (rng.normal(size=SHAPE) * 10.0**power for power in pair)
        ordinary = all(-9 <= power <= 4 for power in pair)
        yield x.astype(jnp.dtype(dtype)), dy.astype(jnp.dtype(dtype)), ordinary


@every_layer
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.pairwise(most=12)
def test_every_magnitude(name, dtype, backend):
    layer, exact = LAYERS[name]
    step = jax.jit(partial(with_grads, layer))
    for x, dy, ordinary in sweep(0, dtype):
        results, want = step(dy, x, SCALE, BIAS), exact(x, SCALE, BIAS, dy)
        finite = stays_in_range(name, x, dy)
        assert_right_or_visible(results, want, dtype, ordinary=ordinary, finite=finite)


@every_layer
@pytest.mark.pairwise
def test_most_of_the_sweep_must_be_finite(name):
    demanded = sum(stays_in_range(name, x, dy) for x, dy, _ in sweep(0, "float32"))
    assert demanded >= (80 if name == "lrn-k0" else 96)


def in_a_scan(layer):
    def function(x, *parameters):
        return lax.map(lambda x: layer(x, *parameters), jnp.stack([x, x]))[0]

    return function


APART = {"scan": in_a_scan, "remat": jax.checkpoint, "eager": lambda layer: layer}


@pytest.mark.parametrize(
    "name", [name for name in LAYERS if name not in ("layer-first", "lrn-k0", "lrn-wide")]
)
@pytest.mark.parametrize("how", APART)
@pytest.mark.parametrize("backend", ["cpu", "xla"], indirect=True)
def test_passes_apart_on_a_freshly_rounded_input(name, how, backend):
    layer, exact = LAYERS[name]

    def step(x, shift, dy):
        apart = APART[how](lambda x, *parameters: layer(x + shift, *parameters))
        y, pullback = jax.vjp(apart, x, SCALE, BIAS)
        return y, *pullback(dy)

    step = step if how == "eager" else jax.jit(step)
    for x, dy, ordinary in itertools.islice(sweep(1, "bfloat16"), 0, None, 5):
        shift = (np.abs(x).max() * 20).astype(x.dtype)  # so the sum loses most bits of x
        want = exact(x + shift, SCALE, BIAS, dy)
        finite = stays_in_range(name, x + shift, dy)
        assert_right_or_visible(
            step(x, shift, dy), want, "bfloat16", ordinary=ordinary, finite=finite
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("mean", [64, 256])
def test_a_residual_sum_is_normalized_as_it_was_rounded(dtype, mean, backend):
    x, dy = draw(0, (3, 16), dtype), draw(1, (3, 16), dtype)
    residual, scale = jnp.full_like(x, mean), jnp.ones(16)
    (y, _), _, _, dscale = with_grads(jaxnorm.add_layer_norm, (dy, 0 * dy), x, residual, scale)
    spec = Spec((1,), (1,), 1e-6, x.dtype)
    want = reference.operation(spec, np.asarray(x), residual, dy=dy)
    assert_close((y, dscale), (want["y"], want["dscale"][0]), dtype=[dtype, "float32"])


def test_derivatives_whose_factor_would_underflow(backend):
    x, dy = np.array([[1e16, 2e16, 4e16, 8e16], [1e-7, -2e-7, 3e-7, 5e-7]], "float32")
    _, dx = with_grads(jaxnorm.layer_norm, dy, x)
    _, tangent = jax.jvp(jaxnorm.layer_norm, (x,), (dy,))  # the Jacobian is symmetric
    assert_close([dx, tangent], [np.array([5.32, -8.82, 3.92, -0.42]) * 1e-24] * 2, 1e-3)


@pytest.mark.parametrize(("size", "k"), [(1e13, 2.0), (1e-12, 0.0)])
def test_lrn_gradient_at_extremes(size, k, backend):
    x, dy, options = draw(0, (3, 20), spread=size), draw(1, (3, 20)), LRN | {"k": k}
    actual = with_grads(partial(jaxnorm.local_response_norm, **options), dy, x)
    assert_close(actual, reference.local_response_norm(x, dy, **options))


@pytest.mark.parametrize(("count", "size"), [(4096, 1e18), (2**20, 1e17), (2, 3e20)])
def test_a_sum_of_squares_that_overflows(count, size, backend):
    signs = np.resize(np.array([1, -1], "float32"), count)
    for y in (jaxnorm.layer_norm(signs * size), jaxnorm.instance_norm(signs[None, :, None] * size)):
        y = np.asarray(y).ravel()
        assert not np.any(np.isfinite(y) & (np.abs(y - signs) > 1e-4))


@pytest.mark.parametrize("beta", [0.6, 0.75])
def test_lrn_of_a_window_of_zeros_is_nan(beta, backend):
    y = jaxnorm.local_response_norm(np.array([0, 0, 0, 0, 1.0]), size=3, k=0, alpha=1, beta=beta)
    np.testing.assert_allclose(y, [np.nan, np.nan, np.nan, 0, 1], rtol=1e-6)
