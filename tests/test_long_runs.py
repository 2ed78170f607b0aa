"""State that must stay right over a long run: bad values, narrow dtypes and small steps."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization
from jax import lax
from support import assert_close, draw

import jaxnorm
import jaxnorm.equinox
import jaxnorm.linen
import jaxnorm.nnx

KEY, PAIR = jax.random.key(0), np.array([[9], [11]], "float32")


@pytest.mark.parametrize("repeats", [1, 400])  # a large batch is first measured by a kernel
@pytest.mark.parametrize(("bad", "mean", "var"), [(np.inf, 5, 0), (np.nan, 5, 0), (1e30, 0, 1)])
def test_a_bad_value_stops_no_other_feature(bad, mean, var, repeats):
    batch = np.tile(np.array([[1, bad, np.inf], [3, 5, np.inf]], "float32"), (repeats, 1))
    moments = jax.jit(jaxnorm.update_moments)(jaxnorm.init_moments(batch[0]), batch)
    assert_close(moments[:3], (np.array([2, mean, 0]), np.array([1, var, 1]), 2.0 * repeats))


def test_the_finite_values_stand_for_their_batch_on_all_shards():
    x = np.array(draw(0, (2, 300, 2)))
    x[0, :100, 1], start = np.inf, jaxnorm.make_moments(np.ones(2), np.zeros(2), 600)
    update = jax.vmap(
        lambda x: jaxnorm.update_moments(start, x, axis_name="i"), axis_name="i", out_axes=None
    )
    finite = np.ma.masked_invalid(np.float64(x.reshape(-1, 2)))
    mean, var = finite.mean(0).data, finite.var(0).data
    assert_close(jax.jit(update)(x)[:3], ((mean + 1) / 2, var / 2 + (mean - 1) ** 2 / 4, 1200.0))


@pytest.mark.parametrize("zero", [0, np.int32(0), False])
def test_floats_for_an_integer_of_the_template_are_refused(zero):
    start = jaxnorm.init_moments({"a": zero, "b": 0.0, "c": None})
    floats = jnp.array([100.0, 300.0])
    moments = jax.jit(jaxnorm.update_moments)(start, {"a": np.arange(2), "b": floats, "c": floats})
    restored = serialization.from_bytes(start, serialization.to_bytes(moments))
    for state in (moments, restored, pickle.loads(pickle.dumps(moments))):
        with pytest.raises(TypeError, match=r"x\['a'\].*its example was an integer"):
            jaxnorm.standardize(dict.fromkeys("abc", floats), state)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_moments_that_were_cast_with_the_model(dtype):
    moments = jax.tree.map(lambda a: a.astype(dtype), jaxnorm.init_moments(0.0))
    for value in (0.0, 0.0, 3.0, 3.0):
        moments = jax.jit(jaxnorm.update_moments)(moments, jnp.full(40_000, value))
    assert_close(moments[:3], (1.5, 2.25, 160_000.0))
    with pytest.raises(ValueError, match="keep it in float32"):
        jaxnorm.update_moments(jax.tree.map(lambda a: a.astype("float16"), moments), jnp.ones(2))


def test_statistics_that_were_cast_with_the_model():
    def step(_, stats):
        return jaxnorm.batch_norm(PAIR, None, None, stats, training=True)[1]

    assert lax.fori_loop(0, 2000, step, jaxnorm.init_stats(1, "bfloat16")).mean == 10
    layer = jaxnorm.nnx.BatchNorm(1, mean_init=8, rngs=nnx.Rngs(0))
    nnx.update(layer, jax.tree.map(lambda a: a.astype("bfloat16"), nnx.state(layer)))
    layer(PAIR)
    assert_close(layer.mean[...], np.array([8.02]))


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinoxs_statistics_in_bfloat16(mode, tmp_path):
    def make(cls):
        return eqx.nn.make_with_state(cls)(1, "b", mode=mode, dtype=jnp.bfloat16)

    eqx.tree_serialise_leaves(tmp_path / "a.eqx", make(eqx.nn.BatchNorm))
    layer, state = eqx.tree_deserialise_leaves(tmp_path / "a.eqx", make(jaxnorm.equinox.BatchNorm))
    x = PAIR.astype(jnp.bfloat16)
    call = jax.vmap(layer, (0, None), (0, None), axis_name="b")
    state = lax.fori_loop(0, 2000, lambda _, state: call(x, state)[1], call(x * 0, state)[1])
    assert_close(
        state.get(layer.batch_state_index or layer.ema_state_index)[0][0], x.dtype.type(10), 0
    )


def test_state_that_is_narrower_than_its_input(x64):
    x, y = np.array([[1e9], [1e9 + 2]]), np.array([[-1.0], [1.0]])
    for cls, options in (("RunningNorm", {}), ("BatchNorm", {"momentum": 0})):
        layer = getattr(jaxnorm.linen, cls)(**options)
        for first in (x, x.astype("float32")):
            variables = layer.init(KEY, first, True)
            variables |= layer.apply(variables, x, False, mutable="batch_stats")[1]
            assert_close(layer.apply(variables, x, True), y, 1e-5)
        layer = getattr(jaxnorm.nnx, cls)(1, rngs=nnx.Rngs(0), **options)
        layer(x)
        assert_close(layer(x, True), y, 1e-5)
    _, stats = jaxnorm.batch_norm(x, None, None, jaxnorm.init_stats(1), training=True, momentum=0)
    assert_close(stats.mean, np.array([1e9 + 1]), 0)


def test_a_plain_average_does_not_stall():
    def step(i, stats):
        x = PAIR + 9990 + (i >= 5000)
        return jaxnorm.batch_norm(x, None, None, stats, training=True, momentum=None)[1]

    assert_close(
        lax.fori_loop(0, 10_000, step, jaxnorm.init_stats(1)).mean, np.array([10000.5]), 1e-6
    )


@pytest.mark.parametrize(("pooled", "var"), [(True, 1.25), (False, 1.0)])
def test_recalibration_does_not_stall(pooled, var):
    layer = jaxnorm.nnx.BatchNorm(1, rngs=nnx.Rngs(0))
    jaxnorm.nnx.recalibrate(layer, [PAIR + 9990] * 2500 + [PAIR + 9991] * 2500, pooled=pooled)
    assert_close((layer.mean[...], layer.var[...]), (np.array([10000.5]), np.array([var])), 1e-7)
