"""`RunningNorm`, in linen and NNX."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from support import assert_close, draw

import jaxnorm.linen
import jaxnorm.nnx

FIRST, SECOND = draw(0, (6, 3, 5), mean=4.0), draw(1, (2, 3, 5), spread=3.0)
MASK = np.array([True, False])[:, None, None]


def by_moments_of(x, *batches):
    seen = np.concatenate(batches, dtype=np.float64)
    mean, var = seen.mean((0, 2), keepdims=True), seen.var((0, 2), keepdims=True)
    return ((np.asarray(x) - mean) / np.sqrt(var + 1e-8)).clip(-2, 2)


def test_linen_absorbs_only_in_training():
    layer = jaxnorm.linen.RunningNorm(axis=1, clip=2)
    state = layer.init(jax.random.key(0), FIRST, False)
    assert state["batch_stats"]["count"] == 0
    _, state = layer.apply(state, FIRST, False, mutable="batch_stats")
    assert_close(layer.apply(state, SECOND, True), by_moments_of(SECOND, FIRST))
    y, state = layer.apply(state, SECOND, False, mask=MASK, mutable="batch_stats")
    assert_close(y, by_moments_of(SECOND, FIRST, SECOND[:1]))


def test_nnx_absorbs_only_in_training():
    layer, call = jaxnorm.nnx.RunningNorm(3, axis=1, clip=2), nnx.jit(lambda f, x: f(x))
    call(layer, FIRST)
    layer.eval()
    assert_close(call(layer, SECOND), by_moments_of(SECOND, FIRST))
    layer.train()
    assert_close(layer(SECOND, mask=MASK), by_moments_of(SECOND, FIRST, SECOND[:1]))
    assert layer.moments.count == 35


def test_nnx_recalibration_leaves_its_moments():
    running, batch = jaxnorm.nnx.RunningNorm(5), jaxnorm.nnx.BatchNorm(5, rngs=nnx.Rngs(0))
    running(FIRST)
    running.eval()
    before = jax.tree.map(np.array, running.moments)
    jaxnorm.nnx.recalibrate(nnx.Sequential(running, batch), [SECOND])
    assert_close(running.moments, before, tolerance=0)
    assert_close(batch.mean[...], running(SECOND, True).mean((0, 1)))


def test_linen_recalibration_leaves_its_moments():
    running = jaxnorm.linen.RunningNorm(False)
    model = nn.Sequential([running, jaxnorm.linen.BatchNorm(False)])
    variables = model.init(jax.random.key(0), FIRST)
    variables |= model.apply(variables, FIRST, mutable="batch_stats")[1]
    stats = jaxnorm.linen.recalibrate(model, variables, [SECOND])["batch_stats"]
    assert_close(stats["layers_0"], variables["batch_stats"]["layers_0"], tolerance=0)


@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_scaling_rewards_despite_a_failed_environment(api):
    x, options = (
        np.array([[1.0], [np.nan], [5.0]], "float32"),
        dict(center=False, nonfinite="example"),
    )
    if api == "nnx":
        y = jaxnorm.nnx.RunningNorm(1, **options)(x)
    else:
        y, _ = jaxnorm.linen.RunningNorm(False, **options).apply({}, x, mutable="batch_stats")
    assert_close(y[::2], np.array([[0.5], [2.5]]))
