"""Inputs that break other normalization layers."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax import lax
from support import assert_close, draw, with_grads

import jaxnorm
from jaxnorm._backends.spec import Spec

pytestmark = pytest.mark.pairwise(most=3)

FRESH = jaxnorm.RunningStats(np.zeros(1, "float32"), np.ones(1, "float32"), np.int32(0))
batch_norm = partial(jaxnorm.batch_norm, scale=None, bias=None, momentum=0.9)
batch_renorm = partial(jaxnorm.batch_renorm, scale=None, bias=None, rmax=3, dmax=5)


def column(*values, dtype="float32"):
    return np.array(values, jnp.dtype(dtype)).reshape(-1, 1)


def viewed(shape, layer):
    """A layer that normalizes one vector, as part of an array of the given shape."""

    def function(x, mask=None):
        def spread(v):
            return jnp.broadcast_to(v.reshape([min(n, 1) for n in shape]), full)

        full = [len(x) if n == -1 else n for n in shape]
        y = layer(spread(x), mask=None if mask is None else spread(mask))
        return y[tuple(slice(None) if n == -1 else 0 for n in shape)]

    return function


def train(layer, axis):
    return lambda x, mask: layer(
        x, stats=jaxnorm.init_stats(x.shape[axis]), training=True, axis=axis, mask=mask
    )[0]


# Each reaches another kernel, or another path through one.
VIEWS = {
    "layer": viewed((2, -1), partial(jaxnorm.layer_norm, epsilon=1e-5)),
    "layer-first": viewed((1, -1, 2), partial(jaxnorm.layer_norm, axis=1, epsilon=1e-5)),
    "batch": viewed((-1, 2), train(batch_norm, -1)),
    "batch-first": viewed((1, 2, -1), train(batch_norm, 1)),
    "renorm": viewed((-1, 1), train(partial(batch_renorm, rmax=1, dmax=0), -1)),
    "group": viewed((1, -1, 4), partial(jaxnorm.group_norm, num_groups=2, epsilon=1e-5)),
    "instance": viewed((2, 1, -1), partial(jaxnorm.instance_norm, axis=1, epsilon=1e-5)),
}
every_view = pytest.mark.parametrize("layer", VIEWS.values(), ids=VIEWS)


def exact(x):
    x = reference.wide(x)
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


@every_view
def test_short_rows_with_a_large_mean(layer, backend):
    x = np.array([10000, 10001, 10002, 10003], "float32")
    assert_close(jax.jit(layer)(x), np.array([-1.3416, -0.4472, 0.4472, 1.3416]), 1e-4)


@every_view
def test_a_million_values(layer, backend):
    layer, noise = jax.jit(layer), np.asarray(draw(0, 1_000_003))
    position = np.arange(len(noise))
    for x in [
        noise + 1e4,
        np.where(position == 0, 1e7, noise + 1e4),
        np.where(position == 0, -3e3, noise),
        np.where(position < 15_000, 1e4, noise),
        noise + position / 100,
    ]:
        x = x.astype("float32")
        assert_close(layer(x), exact(x), 1e-3)


@every_view
def test_constant_rows(layer, backend):
    x = jnp.stack([jnp.full(256, value, "float32") for value in (1234, 1234.567, 0.1, 0)])
    y, dx = with_grads(partial(lax.map, layer), draw(0, x.shape), x)
    assert np.all(y == 0) and np.all(np.isfinite(dx))


@every_view
def test_squares_that_overflow_half_precision(layer, backend):
    x = np.array([300, -300], "float16")
    assert_close([jax.jit(layer)(x), jaxnorm.rms_norm(x)], [np.array([1, -1])] * 2, dtype="float16")


def test_statistics_are_not_rounded_to_the_input(backend):
    for x, mean, var, expected in [
        (column(300, dtype="float16"), 0, 90000, column(1)),
        (column(100, 100.5, dtype="bfloat16"), 100.25, 0.0625, column(-1, 1)),
    ]:
        stats = FRESH._replace(mean=FRESH.mean + mean, var=FRESH.var * var)
        y, _ = batch_norm(x, stats=stats, training=False)
        assert_close(y, expected.astype(x.dtype))


def test_small_updates_are_not_rounded_away(backend):
    x, one = column(-2, 2, dtype="bfloat16"), jnp.ones(1, "bfloat16")

    def step(_, stats):
        return jaxnorm.batch_norm(x, one, one, stats, training=True, momentum=0.999)[1]

    assert_close(lax.fori_loop(0, 1000, step, FRESH).var[0], 4 - 3 * 0.999**1000, 1e-4)


@every_view
@pytest.mark.parametrize("backend", ["auto", "autodiff"], indirect=True)
def test_padding_reaches_nothing(layer, backend):
    x = np.array([1, 3, np.nan, np.inf, -3e38, 7], "float32")
    dy = np.array([1, 2, 0, 0, 0, 0], "float32")
    y, dx = with_grads(partial(layer, mask=dy > 0), dy, x)
    assert_close(y[:2], np.array([-1, 1]))
    assert np.all(np.isfinite(dx)) and np.all(dx[2:] == 0)
    y, dx = with_grads(partial(layer, mask=dy < 0), dy + 1, x)
    assert np.all(np.isfinite(y)) and np.all(np.isfinite(dx))


@pytest.mark.parametrize("training", [True, False])
def test_padding_does_not_reach_parameter_gradients(training):
    def step(x, dy, mask):
        def layer(scale, bias):
            return jaxnorm.batch_norm(x, scale, bias, FRESH, training=training, mask=mask)[0]

        return with_grads(layer, dy, jnp.ones(1), jnp.ones(1))[1:]

    padded = step(column(1, 3, np.nan), column(1, 2, 0), column(1, 1, 0))
    assert_close(padded, step(column(1, 3), column(1, 2), None))


@pytest.mark.parametrize("training", [True, False])
def test_padding_does_not_overflow_half_precision(training):
    x, stats = column(0, 0.01, 500, dtype="float16"), FRESH._replace(var=FRESH.var * 0)
    y, _ = batch_norm(x, stats=stats, training=training, mask=x < 1)
    expected = column(-0.845, 0.845, 0) if training else column(0, 3.163, 0)
    assert_close(y, expected, dtype="float16")


@pytest.mark.parametrize("dtype", [bool, "float32", "int32"])
def test_masks_broadcast(dtype):
    x, mask = draw(0, (1, 3, 4)), np.array([1, 0, 1], dtype).reshape(1, 3, 1)
    y = jaxnorm.group_norm(x, num_groups=2, mask=mask)
    assert_close(y[:, ::2], jaxnorm.group_norm(x[:, ::2], num_groups=2))
    assert_close(y, jaxnorm.group_norm(x, num_groups=2, mask=np.broadcast_to(mask, x.shape)))


@pytest.mark.parametrize("layer", [batch_norm, batch_renorm], ids=["batch", "renorm"])
@pytest.mark.parametrize("momentum", [0.9, None])
def test_bad_batches_leave_the_state(layer, momentum, backend):
    step = partial(layer, stats=FRESH, training=True, momentum=momentum)
    assert_close(step(column())[1], FRESH, 0)
    for bad in (np.inf, np.nan):
        y, stats = step(column(1, bad), activation="relu")
        assert_close(stats, FRESH, 0)
        assert not np.any(np.isfinite(y))
    assert_close(step(column(1, 2), mask=False)[1], FRESH, 0)


def test_a_wholly_masked_feature_alone_keeps_its_state():
    x, stats = np.array([[1, 5], [3, 9]], "float32"), jaxnorm.init_stats(2)
    _, stats = batch_norm(x, stats=stats, training=True, mask=np.array([True, False]))
    assert_close(stats, (np.array([0.2, 0]), np.array([1, 1]), 1))


def test_one_value_a_channel(backend):
    result = batch_norm(column(5), stats=FRESH, training=True, unbiased=True)
    assert_close(result, (column(0), np.array([0.5]), np.array([0.9]), 1))


def test_a_replayed_forward_pass_updates_once(backend):
    def loss(x, steps):
        step = jax.checkpoint(lambda stats, _: batch_norm(x, stats=stats, training=True)[::-1])
        stats, y = lax.scan(step, FRESH, length=steps)
        return jnp.sum(y**3), stats

    for steps, mean in [(1, 0.2), (2, 0.38)]:
        _, stats = jax.grad(loss, has_aux=True)(column(1, 3), steps)
        assert_close((stats.mean[0], stats.count), (mean, steps))


def test_the_state_carries_no_gradient(backend):
    def total(x, mean):
        stats = batch_renorm(x, stats=FRESH._replace(mean=mean), training=True)[1]
        return jnp.sum(stats.mean + stats.var)

    assert_close(jax.grad(total, (0, 1))(column(1, 3), FRESH.mean), (column(0, 0), np.zeros(1)))


def test_higher_derivatives(backend):
    def f(t):
        return jaxnorm.layer_norm(jnp.array([t, 0]), epsilon=0.25) @ jnp.array([1.0, 2.0])

    assert_close((jax.grad(f)(0.7), jax.grad(jax.grad(f))(0.7)), (-0.54982, 0.774914))


def test_renorm_gradient(backend):
    x = column(1, 2, 3, 4)
    result = with_grads(
        lambda x: batch_renorm(x, stats=FRESH, training=True, epsilon=0)[0], column(1, 0, 0, 0), x
    )
    assert_close(result, (x, column(0.3, -0.4, -0.1, 0.2)))


def test_renorm_on_a_constant_feature(backend):
    layer = partial(batch_renorm, stats=FRESH, training=True, epsilon=1e-3)
    y, dx = with_grads(lambda x: layer(x)[0], column(1, 0), column(2, 2))
    assert_close(y, column(1.999, 1.999))
    assert np.all(np.isfinite(dx))


def test_lrn_convention(backend):
    y = jaxnorm.local_response_norm(np.array([1.0, 2, 3]), size=3, k=1, alpha=1, beta=1)
    assert_close(y, np.array([1 / 6, 2 / 15, 3 / 14]))


@pytest.mark.parametrize("beta", [0.75, 0.6])
@pytest.mark.parametrize("large", [1e12, 1e30, np.inf, np.nan])
@pytest.mark.parametrize("axis", [0, 1])
def test_lrn_recovers_after_a_large_value(beta, large, axis, backend):
    x, options = np.array(draw(0, (20, 20))), dict(size=(2, 2), k=1, alpha=1, beta=beta, axis=axis)
    expected, _ = reference.local_response_norm(x, x, **options)
    x[0, 0] = large
    y = np.asarray(jaxnorm.local_response_norm(x, **options))
    assert_close(np.moveaxis(y, axis, 0)[3:], np.moveaxis(expected, axis, 0)[3:])
    if large == 1e12 or (large == 1e30 and backend == "cpu"):
        assert_close(y[0, 0], np.float64(large ** (1 - 2 * beta)))
    else:
        assert np.isnan(y[0, 0])


def test_a_wide_lrn_window_is_one_operation():
    x, options = draw(0, (2, 1024)), dict(size=(1023, 1023), k=1, alpha=0.01, beta=0.75, axis=1)
    with jaxnorm.use_backend("xla"):
        step = jax.jit(partial(with_grads, partial(jaxnorm.local_response_norm, **options)))
        assert len(step.lower(x, x).as_text().splitlines()) < 200
        assert_close(step(x, x), reference.local_response_norm(x, x, **options))


def test_a_masked_gradient_that_crashed_xla():
    x, scales = draw(0, (5, 3, 128, 2, 3)), draw(1, (2, 3))
    mask, options = draw(2, x.shape) > 0, dict(axis=1, num_groups=1, activation="relu")

    def gradient(scale):
        return with_grads(partial(jaxnorm.group_norm, mask=mask, **options), x, x, scale)

    spec = Spec((1, 2, 3, 4), (1,), 1e-6, x.dtype, activation="relu")
    for scale, *results in zip(scales, *jax.jit(jax.vmap(gradient))(scales), strict=True):
        want = reference.operation(
            spec, np.asarray(x), scale=scale.reshape(3, 1, 1, 1), mask=mask, dy=x
        )
        assert_close(results, [want["y"], want["dx"], want["dscale"].ravel()], floor=1)
