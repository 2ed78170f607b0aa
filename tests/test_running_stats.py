"""Running statistics over long runs, at their dtype's limits, and as trainers treat them."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from support import assert_close, draw

import jaxnorm


def absorb(stats, x, **options):
    return jaxnorm.batch_norm(x, None, None, stats, training=True, **options)[1]


@pytest.mark.parametrize("momentum", [None, 0.9999])
def test_a_steady_average_does_not_drift(momentum):
    x = draw(0, (16, 1), mean=1e4)
    first = absorb(jaxnorm.init_stats(1), x, momentum=None)
    last = lax.fori_loop(1, 200_000, lambda _, stats: absorb(stats, x, momentum=momentum), first)
    assert_close(last, first._replace(count=jnp.int32(200_000)), 1e-6)


X, PARTLY = np.array([[9, 9], [11, 11]], "float32"), np.array([True, False])


def test_a_feature_that_sits_out_needs_its_own_count():
    step, stats = partial(absorb, x=X, momentum=None), jaxnorm.init_stats(2)
    with pytest.raises(ValueError, match="one count for all features"):
        step(stats, mask=PARTLY)
    with pytest.raises(Exception, match="one count for all features"):
        jax.block_until_ready(jax.jit(step)(stats, mask=PARTLY))
    assert jax.jit(step)(stats, mask=np.ones((2, 2), bool)).count == 1
    after = step(step(stats._replace(count=jnp.zeros(2, "int32")), mask=PARTLY))
    assert_close(after, (np.array([10, 10]), np.array([1, 1]), np.array([2, 1])))


def test_a_state_that_would_overflow_stays_as_it_was():
    stats, x = jaxnorm.init_stats(1, "float16"), np.array([[-200], [200]], "float32")
    assert_close(absorb(stats, x, unbiased=True, momentum=None), stats, 0)
    assert_close(absorb(stats, x + 2e5, momentum=0.5), stats, 0)


def test_a_batch_whose_blend_fits_is_absorbed():
    x = np.array([[2e5 - 1000], [2e5 + 1000]], "float32")
    stats = absorb(jaxnorm.init_stats(1, "float16"), x, momentum=0.99)
    assert_close(stats, (np.array([2000]), np.array([10001]), 1), dtype=["float16"] * 2 + ["int32"])


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_a_full_counter_stays_full(dtype):
    full = jnp.asarray(np.iinfo(dtype).max, dtype)
    stats = absorb(jaxnorm.init_stats(2)._replace(count=full), X, momentum=0.5)
    assert_close(stats, (np.array([5, 5]), np.array([1, 1]), full))


def test_an_averaged_state_trains_evaluates_and_folds():
    fresh = jaxnorm.init_stats(2)
    stats = optax.incremental_update(absorb(fresh, X, momentum=None), fresh, 0.5)
    assert_close(absorb(stats, X, momentum=None), (np.full(2, 25 / 3), np.ones(2), np.float32(1.5)))
    y, _ = jaxnorm.batch_norm(X, None, None, stats, training=False, epsilon=0)
    kernel, bias = jaxnorm.fold_batch_norm(np.eye(2), None, None, None, stats, epsilon=0)
    assert_close((y, X @ kernel + bias), (X - 5, X - 5))


@pytest.mark.pairwise(most=1)
@pytest.mark.parametrize(("name", "kernel", "mean"), [("kernel", 2, 0), ("bias", 1, 2)])
def test_a_fold_that_overflows_is_refused(name, kernel, mean):
    stats = jaxnorm.RunningStats(np.full(1, mean, "float32"), np.zeros(1, "float32"), 0)
    fold = partial(jaxnorm.fold_batch_norm, kernel_bias=None, scale=[120.0], bias=None, stats=stats)
    for call in (fold, jax.jit(fold)):
        with pytest.raises(Exception, match=f"folded {name} is not finite in float16"):
            jax.block_until_ready(call(np.full((1, 1), kernel, "float16")))
    gain = 120 / np.sqrt(1e-5)
    expected = np.full((1, 1), kernel * gain), np.full(1, -mean * gain)
    assert_close(fold(np.full((1, 1), kernel, "float32")), expected)


@pytest.mark.parametrize(
    ("kernel_shape", "out_axis", "gain_shape", "bias_shape", "stats_shape"),
    [
        ((6, 2, 3, 3), 0, (6, 1, 1, 1), (6, 1, 1), (6,)),
        ((3, 3, 2, 6), -1, (6,), (6,), (1, 1, 1, 6)),
        ((5, 5, 3, 2), (-2, -1), (3, 2), None, (6,)),
    ],
    ids=["equinox", "haiku", "keras"],
)
def test_folding_keeps_the_frameworks_shapes(
    kernel_shape, out_axis, gain_shape, bias_shape, stats_shape
):
    kernel = np.float64(draw(0, kernel_shape))
    before, scale, bias, mean, spread = np.float64(draw(1, (5, 6)))
    scale_, bias_, *moments = (a.reshape(stats_shape) for a in (scale, bias, mean, spread**2))
    arguments = before.reshape(bias_shape) if bias_shape else None, scale_, bias_
    fold = partial(jaxnorm.fold_batch_norm, kernel, *arguments, jaxnorm.RunningStats(*moments, 0))
    gain = scale / np.sqrt(spread**2 + 1e-5)
    offset = ((before if bias_shape else 0) - mean) * gain + bias
    expected = kernel * gain.reshape(gain_shape), offset.reshape(bias_shape or 6)
    assert_close(fold(out_axis=out_axis), expected)
    with pytest.raises(
        ValueError, match=re.escape(f"out_axis={3 if out_axis == -1 else out_axis}")
    ):
        fold(out_axis=1)
