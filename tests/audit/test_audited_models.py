"""`audit`, `verify` and `param_labels` on each framework's models, fused or not."""

import os

import equinox as eqx
import haiku as hk
import jax
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from support import draw

import jaxnorm
import jaxnorm.equinox

os.environ["KERAS_BACKEND"] = "jax"
KEY, X = jax.random.key(0), draw(0, (16, 4))
SCALE, BIAS, OTHER = "norm_scale", "norm_bias", "other"


# Each gives a model, its arguments, its labels in order, and the end of its scale's path.
def linen():
    model = nn.Sequential([nn.Dense(4, use_bias=False), nn.BatchNorm(False, momentum=0.1)])
    return model, (model.init(KEY, X), X), [OTHER] * 3 + [BIAS, SCALE], "['layers_1']['scale']"


def flax_nnx():
    rngs = nnx.Rngs(0)
    dense, norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.1, rngs=rngs)
    return nnx.Sequential(dense, norm), (X,), [OTHER, OTHER, BIAS, SCALE], "[1].scale.value"


def equinox():
    model = eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=KEY), eqx.nn.LayerNorm(4, 2.0)])
    return model, (X[0],), [OTHER, OTHER, SCALE, BIAS], "model.layers[1].weight"


def haiku():
    model = hk.transform_with_state(lambda x: hk.BatchNorm(True, True, 0.1)(x, True))
    return model, (*model.init(KEY, X), None, X), [BIAS, SCALE], "['batch_norm']['scale']"


def keras_model():
    import keras

    norm = keras.layers.BatchNormalization(momentum=0.1, name="norm")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), norm])
    return model, (X,), [OTHER, OTHER, SCALE, BIAS], "norm/gamma']"


def state_of(model):
    is_keras = hasattr(model, "get_weights")
    leaves = model.get_weights() if is_keras else jax.tree.leaves(model)
    return [np.asarray(leaf).tolist() for leaf in leaves if hasattr(leaf, "dtype")]


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("build", [linen, flax_nnx, equinox, haiku, keras_model])
@pytest.mark.pairwise(most=3)
def test_audit_and_labels(build, is_fused):
    model, args, labels, path = build()
    model, before = jaxnorm.fuse(model) if is_fused else model, state_of(model)
    kwargs = {"training": True} if build is keras_model else {}
    report = jaxnorm.audit(model, *args, **kwargs)
    assert [f.kind for f in report.findings] == ["epsilon" if build is equinox else "momentum"]
    assert report.findings[0].file == report.rows[0].file == __file__
    assert report.rows[0].parameters[0].endswith(path) and len(report.rows[0].parameters) == 2
    assert jax.tree.leaves(jaxnorm.param_labels(model, *args, **kwargs)) == labels
    assert state_of(model) == before
    if build is keras_model:
        assert report.rows[0].module.endswith("norm")


@pytest.mark.parametrize("build", [linen, flax_nnx, equinox, haiku, keras_model])
@pytest.mark.exhaustive
def test_verify(build):
    model, args, _, _ = build()
    before = state_of(model)
    kwargs = {"training": True} if build is keras_model else {}
    (row,) = jaxnorm.verify(model, *args, **kwargs).rows
    assert 0 < row.error < 1e-5 and 0 < row.fused_error < 1e-5 and state_of(model) == before


def test_labels_for_a_method_and_for_a_model_as_the_first_argument():
    model, args, labels, _ = flax_nnx()
    assert jax.tree.leaves(jaxnorm.param_labels(model.__call__, *args)) == labels
    model, args, labels, _ = equinox()
    function = eqx.filter_jit(lambda model, x: model(x))
    assert jax.tree.leaves(jaxnorm.param_labels(function, model, *args)) == labels


def test_nnxs_optimizer_takes_the_labels():
    model, args, _, _ = flax_nnx()
    steps = {OTHER: optax.set_to_zero(), SCALE: optax.sgd(0.5), BIAS: optax.sgd(2.0)}
    partition = optax.partition(steps, jaxnorm.param_labels(model, *args))
    ones = jax.tree.map(np.ones_like, nnx.state(model, nnx.Param))
    nnx.Optimizer(model, partition, wrt=nnx.Param).update(model, ones)
    dense, norm = model.layers
    assert (dense.bias[0], norm.scale[0], norm.bias[0]) == (0, 0.5, -2)


@pytest.mark.parametrize("mode", ["ema", "batch"])
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.pairwise(most=2)
def test_our_batch_norm_for_equinox(mode, inference):
    make = eqx.nn.make_with_state(jaxnorm.equinox.BatchNorm)
    args = *make(4, "batch", mode=mode, inference=inference), X

    def apply(layer, state, x):
        return jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)

    assert jax.tree.leaves(jaxnorm.param_labels(apply, *args))[:2] == [SCALE, BIAS]
    assert not jaxnorm.audit(apply, *args).findings


def test_labels_need_parameters():
    model, (variables, x), _, _ = linen()
    with pytest.raises(TypeError, match="pass the parameters too"):
        jaxnorm.param_labels(model.apply)
    with pytest.raises(TypeError, match="unbind"):
        jaxnorm.param_labels(model.bind(variables), x)
