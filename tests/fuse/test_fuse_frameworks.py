"""The norms of Flax, Haiku, Keras and Equinox, as those packages write them."""

import os
from functools import partial

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from fuse_support import assert_agrees, found
from support import assert_close, draw

import jaxnorm

os.environ["KERAS_BACKEND"] = "jax"
KEY, SHAPE = jax.random.key(0), (4, 3, 5, 8)
MASK = np.asarray(draw(9, (4, 3, 5, 1))) > -0.5


def linen(name, call=(), **options):
    def build(dtype):
        layer = getattr(nn, name)(dtype=dtype, **options)
        return layer.init(KEY, jnp.ones(SHAPE)), partial(
            layer.apply, mutable="batch_stats", **dict(call)
        )

    return build


def flax_nnx(name, *args):
    def build(dtype):
        graphdef, state = nnx.split(getattr(nnx, name)(8, *args, dtype=dtype, rngs=nnx.Rngs(0)))

        def apply(state, x):
            layer = nnx.merge(graphdef, state, copy=True)
            return layer(x), nnx.state(layer, nnx.BatchStat)

        return state, apply

    return build


def haiku(function, shape=SHAPE):
    def build(dtype):
        model = hk.transform_with_state(function)
        params, state = jax.jit(model.init)(KEY, jnp.ones(shape, dtype))
        return params, lambda params, x: model.apply(params, state, None, x)

    return build


def keras_layer(name, *args, **call):
    def build(dtype):
        import keras

        policy = "float32" if dtype == "float32" else "mixed_bfloat16"
        layer = getattr(keras.layers, name)(*args, dtype=policy)
        layer.build(SHAPE)
        params, state = (
            [v.value for v in vs]
            for vs in (layer.trainable_variables, layer.non_trainable_variables)
        )
        return params, lambda params, x: layer.stateless_call(
            params, state, x, training=True, **call
        )

    return build


def equinox(name, *args, **options):
    def build(dtype):
        layer, state = eqx.nn.make_with_state(getattr(eqx.nn, name))(*args, **options, dtype=dtype)
        arrays, structure = jax.tree.flatten(state)

        def apply(layer, x):
            y, state = jax.vmap(layer, (0, None), (0, None), axis_name="b")(
                x, structure.unflatten(arrays)
            )
            return y, jax.tree.leaves(state)

        params, rest = eqx.partition(layer, eqx.is_inexact_array)
        return params, lambda params, x: apply(eqx.combine(params, rest), x)

    return build


LAYERS = {
    "linen layer": (linen("LayerNorm"), "layer_norm"),
    "linen layer, slow variance": (linen("LayerNorm", use_fast_variance=False), "layer_norm"),
    "linen rms": (linen("RMSNorm"), "rms_norm"),
    "linen batch": (linen("BatchNorm", use_running_average=False), "batch_norm"),
    "linen masked": (linen("BatchNorm", {"mask": MASK}, use_running_average=False), "batch_norm"),
    "linen group": (linen("GroupNorm", num_groups=2), "group_norm"),
    "linen instance": (linen("InstanceNorm"), "instance_norm"),
    "nnx layer": (flax_nnx("LayerNorm"), "layer_norm"),
    "nnx rms": (flax_nnx("RMSNorm"), "rms_norm"),
    "nnx batch": (flax_nnx("BatchNorm"), "batch_norm"),
    "nnx group": (flax_nnx("GroupNorm", 2), "group_norm"),
    "nnx instance": (flax_nnx("InstanceNorm"), "instance_norm"),
    "haiku layer": (haiku(lambda x: hk.LayerNorm(-1, True, True)(x)), "layer_norm"),
    "haiku rms": (haiku(lambda x: hk.RMSNorm(-1)(x)), "rms_norm"),
    "haiku batch": (haiku(lambda x: hk.BatchNorm(True, True, 0.5)(x, True)), "batch_norm"),
    "haiku group": (haiku(lambda x: hk.GroupNorm(2)(x)), "group_norm"),
    "haiku instance": (haiku(lambda x: hk.InstanceNorm(True, True)(x)), "instance_norm"),
    "keras layer": (keras_layer("LayerNormalization"), "layer_norm"),
    "keras rms": (keras_layer("RMSNormalization"), "rms_norm"),
    "keras batch": (keras_layer("BatchNormalization"), "batch_norm"),
    "keras masked": (keras_layer("BatchNormalization", mask=MASK[..., 0]), "batch_norm"),
    "keras group": (keras_layer("GroupNormalization", 2), "group_norm"),
    "keras unit": (keras_layer("UnitNormalization"), "l2_normalize"),
    "equinox layer": (equinox("LayerNorm", SHAPE[1:]), "layer_norm"),
    "equinox rms": (equinox("RMSNorm", SHAPE[1:]), "rms_norm"),
    "equinox group": (equinox("GroupNorm", 3, 3), "instance_norm"),
    "equinox batch": (equinox("BatchNorm", 3, "b", mode="batch"), "batch_norm"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_it_is_found(name):
    build, layer = LAYERS[name]
    for dtype in ("float32", "bfloat16"):
        params, apply = build(dtype)
        assert [row[0] for row in found(apply, params, jnp.ones(SHAPE, dtype))] == [layer]


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_it_agrees(name):
    assert assert_agrees(LAYERS[name][0], draw(0, SHAPE, mean=0.5)) == 1


@pytest.mark.slow
def test_haikus_resnet():
    def model(x):
        return hk.nets.ResNet(
            (1, 1, 1, 1), 4, channels_per_group=(32, 32, 64, 64), strides=(1, 1, 2, 1)
        )(x, is_training=True)

    shape = (8, 32, 32, 3)
    assert assert_agrees(haiku(model, shape), draw(0, shape)) == 17


def test_equinoxs_ema_mode_is_a_mix_with_running_statistics():
    layer, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "b", mode="ema")
    apply = jax.vmap(layer, (0, None), (0, None), axis_name="b")
    assert [row.status for row in jaxnorm.audit(apply, jnp.ones(SHAPE), state).rows] == ["kept"]


@pytest.mark.slow
def test_a_keras_model_trains_through_fit():
    import keras

    def fit(fused):
        keras.utils.set_random_seed(0)
        norms = [
            keras.layers.BatchNormalization(),
            keras.layers.ReLU(),
            keras.layers.LayerNormalization(),
        ]
        model = keras.Sequential(
            [keras.Input((8,)), keras.layers.Dense(16), *norms, keras.layers.Dense(1)]
        )
        model.compile(keras.optimizers.SGD(0.05), "mse")
        if fused:
            model.compute_loss_and_updates = jaxnorm.fuse(model.compute_loss_and_updates)
        x = np.asarray(draw(0, (64, 8)))
        history = model.fit(x, x[:, :1] ** 2, 16, epochs=3, shuffle=False, verbose=0).history
        return np.float32(history["loss"]), model.get_weights()

    losses, weights = fit(fused=True)
    assert losses[-1] < losses[0]
    assert_close((losses, weights), fit(fused=False), floor=1)
