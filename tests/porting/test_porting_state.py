"""Ported layers go on from where their source stopped. These need no other framework."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close, draw

import jaxnorm.linen
import jaxnorm.nnx
from jaxnorm import porting

ZEROS, KEY = jnp.zeros((2, 1)), jax.random.key(0)
AVERAGE = {"running_mean": np.full(1, 10.0), "running_var": np.ones(1), "num_batches_tracked": 99}
OPTIONS = porting.torch.batch_norm(1, momentum=None, affine=False)


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_an_average_needs_its_count(transform):
    layer = jaxnorm.nnx.BatchNorm(1, **OPTIONS, rngs=nnx.Rngs(0))
    step = transform(lambda layer: layer(ZEROS))
    nnx.update(layer, *porting.torch.variables(AVERAGE).values())
    before = nnx.clone(layer)
    with pytest.raises(Exception, match="count_for"):
        jax.block_until_ready(step(nnx.clone(layer) if transform is nnx.jit else layer))
    assert layer.mean[...] == 10
    nnx.update(layer, *porting.torch.variables(AVERAGE, count_for="nnx").values())
    step(layer)
    assert_close(layer.mean[...], np.array([9.9]))
    jaxnorm.nnx.start_finetuning(before)
    step(before)
    assert before.mean[...] == 0


def test_an_average_without_its_count_gives_nan_where_it_cannot_raise():
    layer, variables = jaxnorm.linen.BatchNorm(False, **OPTIONS), porting.torch.variables(AVERAGE)

    def step(variables):
        return layer.apply(variables, ZEROS, mutable=["batch_stats", "finetune"])

    with pytest.raises(ValueError, match="count_for"):
        step(variables)
    y, state = jax.export.export(jax.jit(step))(variables).call(variables)
    assert np.isnan(y).all() and state["batch_stats"]["mean"] == 10


def spectral(weight, u, v, x, layer, **keywords):
    weights = {"weight_orig": weight, "weight_u": u, "weight_v": v}
    weights = {name: np.array(array, "float32") for name, array in weights.items()}
    options, variables = porting.torch.wrapper(weights, **keywords)
    wrapper = jaxnorm.linen.SpectralNorm(layer, **options)
    return wrapper.apply(variables, np.array(x, "float32"), update_stats=False)


def test_spectral_norm_evaluates_with_the_stored_vectors():
    y = spectral(np.diag([2, 1]), [0.6, 0.8], [0.6, 0.8], [1, 1], nn.Dense(2, use_bias=False))
    assert_close(y, np.array([2, 1]) / 1.36)


def test_the_stored_vectors_tell_spectral_norms_dim():
    weight = [[[3, 0], [0, 4]], [[0, 0], [0, 0]]]
    layer = nn.ConvTranspose(2, (2,), padding="VALID", use_bias=False, transpose_kernel=True)
    y = spectral(weight, [1, 0], [0.6, 0, 0, 0.8], [[1, 0]], layer, transposed=True)
    assert_close(y, np.diag([0.6, 0.8]))


def test_a_grouped_transposed_convolution_is_named():
    weights = {"weight_v": np.ones((4, 2, 3)), "weight_g": np.ones((4, 1, 1)), "bias": np.ones(4)}
    with pytest.raises(ValueError, match="groups=2"):
        porting.torch.wrapper(weights, transposed=True)


def test_pytorchs_instance_norm_gains_no_parameters():
    options, x = porting.torch.instance_norm(4), draw(0, (2, 3, 4))
    y, variables = jaxnorm.linen.InstanceNorm(**options).init_with_output(KEY, x)
    assert variables == {}
    assert_close(jaxnorm.instance_norm(x, **options), y)
    with pytest.raises(ValueError, match="affine=True"):
        jaxnorm.instance_norm(x, jnp.ones(4), **options)


def test_keras_puts_the_scale_of_rms_norm_on_the_last_axis():
    options, x, scale = porting.keras.rms_norm(axis=1), draw(0, (2, 3, 3)), draw(1, 3)
    y = x / jnp.sqrt(jnp.mean(x**2, 1, keepdims=True) + 1e-6) * scale
    assert_close(jaxnorm.rms_norm(x, scale, **options), y)
    assert_close(jaxnorm.linen.RMSNorm(**options).apply({"params": {"scale": scale}}, x), y)


def test_renorm_goes_on_from_sbxs_steps():
    x, stats = (
        jnp.array([[1.0], [3.0]]),
        {"mean": jnp.zeros(1), "var": jnp.ones(1), "steps": 50_000},
    )
    options = dict(use_running_average=False, use_scale=False, use_bias=False)
    layer = jaxnorm.linen.BatchRenorm(**options)
    y, state = layer.apply({"batch_stats": stats}, x, mutable="batch_stats")
    assert_close(y, x)
    assert state["batch_stats"].keys() == stats.keys() and state["batch_stats"]["steps"] == 50_001
    layer = jaxnorm.nnx.BatchRenorm(1, **options, rngs=nnx.Rngs(0))
    nnx.update(layer, stats)
    assert_close(layer(x), x)
