"""Each way to write a norm is found, each look-alike is kept, and all stay the same function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from fuse_support import assert_same, found
from spellings import LOOK_ALIKES, NORMS, rms, valid
from support import draw

import jaxnorm

ARGS = draw(0, (4, 8, 8), mean=0.3), draw(1, 8), draw(2, 8), draw(3, (4, 8, 8))


@pytest.mark.parametrize("name", NORMS)
def test_a_spelling(name):
    function, *expected = NORMS[name]
    assert found(function, *ARGS) == expected


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.pairwise(most=16)
def test_a_spelling_is_the_same_function_on_the_kernels(name):
    with jaxnorm.use_backend("cpu", fallback=True):
        assert_same(NORMS[name][0], *ARGS)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.pairwise(most=4)
def test_a_spelling_is_the_same_function_on_xla(name):
    assert_same(NORMS[name][0], *ARGS)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.pairwise(most=3)
def test_a_spelling_in_bfloat16_is_found_and_keeps_its_dtypes(name):
    function, *expected = NORMS[name]
    args = [jax.ShapeDtypeStruct(a.shape, jnp.bfloat16) for a in ARGS]
    assert [row[0] for row in found(function, *args)] == [row[0] for row in expected]
    assert jax.eval_shape(jaxnorm.fuse(function), *args) == jax.eval_shape(function, *args)


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike(name):
    function, words = LOOK_ALIKES[name]
    (row,) = jaxnorm.audit(function, *ARGS).rows
    assert row.status == "kept" and words in row.reason and row.file.endswith("spellings.py")


def test_nothing_moves_across_a_rounding_that_shows():
    def llama(x, w):
        return rms(x.astype("float32")).astype(x.dtype) * w

    x = ARGS[0].astype("bfloat16")
    assert found(llama, x, ARGS[1]) == found(llama, x, x[0, 0]) == [["rms_norm"]]
    assert np.mean(jaxnorm.fuse(llama)(x, ARGS[1]) == llama(x, ARGS[1])) > 0.99


def test_flaxs_layer_norm_becomes_accurate():
    x = draw(0, (16, 256), mean=1e4)
    exact = np.float64(x) - np.float64(x).mean(-1, keepdims=True)
    exact /= exact.std(-1, keepdims=True)
    layer = nn.LayerNorm()
    variables = layer.init(jax.random.key(0), x)
    assert np.abs(layer.apply(variables, x) - exact).max() > 1
    assert np.abs(jax.jit(jaxnorm.fuse(layer.apply))(variables, x) - exact).max() < 1e-3


def test_the_statistics_of_an_empty_mask_are_the_originals():
    def function(x, mask):
        m, v = x.mean(1, where=mask, keepdims=True), x.var(1, where=mask, keepdims=True)
        return (x - m) / jnp.sqrt(v + 1e-3), m, v

    mask = valid(ARGS[3]).at[1].set(False)
    got, expected = (jax.jit(f)(ARGS[0], mask)[1:] for f in (jaxnorm.fuse(function), function))
    np.testing.assert_allclose(got, expected, 1e-5, 1e-6)
    assert np.isnan(got[0][1]).all()


def test_our_own_layers_gain_their_neighbours():
    def model(x, w, b, z):
        h = jaxnorm.layer_norm(x + z, w) + b
        y, stats = jaxnorm.batch_norm(jnp.sin(h), w, b, jaxnorm.init_stats(8), training=True)
        y = jaxnorm.group_norm(jax.nn.relu(y + z), w, num_groups=2)
        return jax.nn.silu(y), stats.mean, stats.var

    assert found(model, *ARGS) == [
        ["layer_norm", "residual", "scale", "bias"],
        ["batch_norm", "scale", "bias", "skip", "relu"],
        ["group_norm", "scale", "silu"],
    ]
    assert_same(model, *ARGS)
    assert len(jaxnorm.explain(jaxnorm.fuse(model), *ARGS)) == 3


@pytest.mark.parametrize("name", ["statistics in the loss", "add before", "add and relu"])
@pytest.mark.parametrize("backend", ["auto", "xla"])
@pytest.mark.pairwise(most=2)
def test_fusing_twice_is_harmless(name, backend):
    function = NORMS[name][0]
    with jaxnorm.use_backend(backend):
        assert_same(function, *ARGS, fused=jaxnorm.fuse(jaxnorm.fuse(function)))


def test_our_own_layer_stays_if_its_skip_needs_its_total():
    def model(x, w, b, z):
        y, total = jaxnorm.add_rms_norm(x, z, w)
        return y + jnp.sin(total)

    assert_same(model, *ARGS)


def test_a_count_over_its_floor_is_not_one():
    def function(x, w, b, z):
        count = (z[:, :, :1] > 0).at[0].set(False).astype(x.dtype).sum(1, keepdims=True)
        return rms(x) * count / jnp.maximum(count, 1)

    assert_same(function, *ARGS)


def test_a_sum_that_is_written_twice_is_added_once():
    def block(x, update):
        return jax.nn.standardize(x + update), x + update

    x, update = draw(0, (8, 16)), draw(1, (8, 16))
    assert_same(block, x, update)
    with jaxnorm.use_backend("auto"):
        program = jax.make_jaxpr(jaxnorm.fuse(block))(x, update)
    assert "add" not in {equation.primitive.name for equation in program.eqns}
