import copy
import functools

import cloudpickle
import haiku as hk
import jax
import optax
import pytest
from models_support import (
    KEY,
    SGD,
    STEPS,
    X,
    assert_exports,
    assert_on_kernels,
    assert_trains_alike,
    error,
    layers,
    pickled,
)

import jaxnorm
from jaxnorm import fuse


def encode(x):
    return hk.LayerNorm(-1, True, True)(x)


def net(x, train):
    x = jax.nn.relu(hk.BatchNorm(True, True, 0.9)(hk.Linear(8)(x), train))
    return encode(hk.dropout(hk.next_rng_key(), 0.25, x))


MODEL = hk.transform_with_state(net)


def start(model):
    return jax.jit(model.init, static_argnums=2)(KEY, X, True)


def train(model):
    @jax.jit
    def step(params, state, moments, key):
        def loss(params):
            y, new = model.apply(params, state, key, X, True)
            return error(y), new

        (value, new), grads = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = SGD.update(grads, moments)
        return value, optax.apply_updates(params, updates), new, moments

    (params, state), losses = start(model), []
    moments = SGD.init(params)
    for key in jax.random.split(KEY, STEPS):
        value, params, state, moments = step(params, state, moments, key)
        losses.append(value)
    return losses, (params, state)


@pytest.mark.exhaustive
def test_it_trains_like_the_original_to_the_same_checkpoint():
    assert type(fuse(MODEL)) is hk.TransformedWithState and fuse(fuse(MODEL)) == fuse(MODEL)
    assert_trains_alike(train(fuse(MODEL)), train(MODEL))


@pytest.mark.exhaustive
def test_its_norms_are_on_the_kernels(kernels):
    arguments = *start(MODEL), KEY, X, True
    assert_on_kernels(fuse(MODEL).apply, *arguments)
    assert len(jaxnorm.audit(MODEL, *arguments).rows) == 2


@pytest.mark.exhaustive
def test_it_copies_and_exports():
    model = hk.transform(encode)
    params, fused = model.init(KEY, X), fuse(model)
    for twin in (pickled(fused, cloudpickle.dumps), copy.deepcopy(fused)):
        assert layers(hk.without_apply_rng(twin).apply, params, X) == ["layer_norm"]
    assert_exports(*(functools.partial(m.apply, params, None) for m in (fused, model)))


@pytest.mark.exhaustive
def test_each_function_of_a_multi_transform_is_fused():
    def functions():
        norm = hk.LayerNorm(-1, True, True)
        return norm, {"encode": norm}

    model = fuse(hk.multi_transform(functions))
    assert layers(model.apply["encode"], model.init(KEY, X), None, X) == ["layer_norm"]


@pytest.mark.exhaustive
def test_the_warning_names_the_model_and_spares_evaluation():
    def plain(x, train):
        return hk.BatchNorm(True, True, 0.9)(x, train) if x.ndim == 2 else x

    model = fuse(hk.transform_with_state(plain))
    variables = start(model)
    assert model.apply(*variables, None, X, False)[0].shape == X.shape
    with pytest.warns(UserWarning, match="fuse: plain has no norm"):
        model.apply(*variables, None, X[0], False)


def test_a_bare_module_is_refused():
    with pytest.raises(TypeError, match=r"Write jaxnorm.fuse\(hk.transform"):
        hk.transform(lambda: fuse(hk.Linear(8))).init(KEY)
