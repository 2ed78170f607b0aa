"""Arguments that would give a wrong or a meaningless number get an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close

import jaxnorm
import jaxnorm.linen
import jaxnorm.nnx
from jaxnorm import porting

X, MOMENTS = jnp.array([[1.0], [3.0]]), jaxnorm.init_moments(np.zeros(1, "float32"))


def test_large_integers_do_not_wrap():
    x = np.array([[5_000_000_000], [7_000_000_000]])
    layer = jaxnorm.nnx.RunningNorm(1, rngs=nnx.Rngs(0))
    assert_close(layer(x), np.array([[-1.0], [1.0]]))
    moments = jaxnorm.update_moments(MOMENTS, x)
    assert_close(moments.mean, np.array([6e9]))
    assert_close(jaxnorm.standardize(x, moments), np.array([[-1.0], [1.0]]))


def test_weights_are_no_mask_for_moments():
    with pytest.raises(ValueError, match="Weights are not supported"):
        jaxnorm.update_moments(MOMENTS, X, mask=np.array([3, 1]))
    with pytest.raises(ValueError, match="Weights are not supported"):
        jaxnorm.nnx.RunningNorm(1, rngs=nnx.Rngs(0))(X, mask=np.array([[3], [1]]))


@pytest.mark.parametrize(
    "call",
    [
        lambda **k: jaxnorm.layer_norm(X, **k),
        lambda **k: jaxnorm.l2_normalize(X, **k),
        lambda **k: jaxnorm.spectral_norm(X, X[0], **k),
        lambda **k: jaxnorm.standardize(X, MOMENTS, **k),
    ],
)
def test_an_infinite_epsilon(call):
    with pytest.raises(ValueError, match="epsilon is inf"):
        call(epsilon=np.inf)


@pytest.mark.parametrize("name", ["scale_offset", "alpha", "beta", "k"])
def test_other_infinite_constants(name):
    layer = jaxnorm.rms_norm if name == "scale_offset" else jaxnorm.local_response_norm
    with pytest.raises(ValueError, match=f"{name} is inf"):
        layer(X, **{name: np.inf})


def batch_norm(x, mask):
    return jaxnorm.batch_norm(x, None, None, jaxnorm.init_stats(1), training=True, mask=mask)


@pytest.mark.parametrize("mask", [[[0.0], [-1e9]], [[3.0], [1.0]], [[0], [-1]]])
def test_what_is_no_mask_raises_or_under_jit_gives_nan(mask):
    def moments(x, mask):
        return jaxnorm.update_moments(MOMENTS, x, mask=mask).mean, None

    def running(x, mask):
        layer = jaxnorm.nnx.RunningNorm(1)
        return layer(x, mask=mask), layer.moments

    def layer_norm(x, mask):
        return jaxnorm.layer_norm(x, axis=0, mask=mask, activation="relu"), None

    states = {batch_norm: jaxnorm.init_stats(1), running: MOMENTS, moments: None, layer_norm: None}
    for call, before in states.items():
        with pytest.raises(ValueError, match="Weights are not supported"):
            call(X, np.array(mask))
        y, state = jax.jit(call)(X, np.array(mask))
        assert np.isnan(y).all()
        assert_close(state, before, 0)
        assert np.isfinite(jax.jit(call)(X, np.ones_like(mask))[0]).all()


def test_options_that_have_no_sensible_effect_are_refused():
    with pytest.raises(ValueError, match="names no axis"):
        jaxnorm.l2_normalize(X, axis=())
    with pytest.raises(ValueError, match="no effect without an axis_name"):
        jaxnorm.layer_norm(X, axis_index_groups=[[0]])
    with pytest.raises(ValueError, match="no BatchNorm of jaxnorm's"):
        jaxnorm.nnx.start_finetuning(nnx.BatchNorm(1, rngs=nnx.Rngs(0)))
    # While it initializes, a module drops its axis name, and that is no cause for an error.
    for layer in (jaxnorm.linen.LayerNorm, jaxnorm.linen.BatchNorm):
        options = {"use_running_average": False} if layer is jaxnorm.linen.BatchNorm else {}
        layer = layer(axis_name="i", axis_index_groups=[[0]], **options)
        jax.eval_shape(layer.init, jax.random.key(0), X)


def test_caffe2s_helper_has_names_of_its_own():
    options = porting.caffe2.batch_norm(8, init_scale=0.5, init_bias=2.0, num_batches=1)
    assert (options["scale_init"], options["bias_init"]) == (0.5, 2.0)
    with pytest.raises(TypeError, match="only one"):
        porting.caffe2.batch_norm(8, init_scale=0.5, scale_init_value=2.0)


@pytest.mark.pairwise(most=1)
@pytest.mark.parametrize("momentum", [9.9, np.array([-0.5], "float32")])
def test_a_traced_momentum_out_of_range_raises_or_else_stores_nothing(momentum):
    stats = jaxnorm.init_stats(1)

    @jax.jit
    def step(momentum):
        return jaxnorm.batch_norm(3 * X, None, None, stats, training=True, momentum=momentum)[1]

    with pytest.raises(Exception, match="must be between 0 and 1"):
        jax.block_until_ready(step(momentum))
    assert_close(jax.export.export(step)(momentum).call(momentum), stats, 0)  # which cannot raise
    assert_close(step(0 * momentum + 0.5), (np.array([3.0]), np.array([5.0]), 1))


def test_other_traced_options_out_of_range_give_nan():
    def renorm(rmax=2, dmax=2):
        stats = jaxnorm.init_stats(1)
        return jaxnorm.batch_renorm(X, None, None, stats, training=True, rmax=rmax, dmax=dmax)[0]

    @jax.jit
    def outputs(value):
        layer_norm = jaxnorm.layer_norm(X, axis=0, epsilon=value)
        clipped = jaxnorm.standardize(X, MOMENTS, clip=value)
        return renorm(rmax=1 + value), renorm(dmax=value), layer_norm, clipped

    assert np.isnan(outputs(-0.5)).all() and np.isfinite(outputs(0.5)).all()
    assert np.isfinite(outputs(-1e-7)[0]).all()  # a schedule may round to just below 1


def test_a_traced_negative_variance_is_refused():
    make = jax.jit(lambda var: jaxnorm.make_moments(1.0, var, 10))
    with pytest.raises(Exception, match="var must be finite and not negative"):
        jax.block_until_ready(make(-4.0))
    assert make(4.0).var == 4
