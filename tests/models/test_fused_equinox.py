import io

import equinox as eqx
import jax
import pytest
from models_support import (
    COPIES,
    KEY,
    SGD,
    STEPS,
    X,
    assert_exports,
    assert_on_kernels,
    assert_trains_alike,
    error,
    layers,
)
from support import assert_close

from jaxnorm import fuse


class Net(eqx.Module):
    dense: eqx.nn.Linear
    batch: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    norm: eqx.nn.LayerNorm

    def __init__(self, key=KEY):
        self.dense, self.norm = eqx.nn.Linear(8, 8, key=key), eqx.nn.LayerNorm(8)
        self.batch, self.dropout = eqx.nn.BatchNorm(8, "b", mode="batch"), eqx.nn.Dropout(0.25)

    def __call__(self, x, state, key):
        x, state = self.batch(self.dense(x), state)
        return self.encode(self.dropout(jax.nn.relu(x), key=key)), state

    def encode(self, x):
        return self.norm(x)


def apply(model, state, key=KEY):
    batched = jax.vmap(model, (0, None, 0), (0, None), axis_name="b")
    return batched(X, state, jax.random.split(key, len(X)))


def arrays(tree):
    return jax.tree.leaves(eqx.filter(tree, eqx.is_array))


def train(model, state):
    @eqx.filter_jit
    def step(model, state, moments, key):
        def loss(model):
            y, new = apply(model, state, key)
            return error(y), new

        (value, new), grads = eqx.filter_value_and_grad(loss, has_aux=True)(model)
        updates, moments = SGD.update(grads, moments)
        return value, eqx.apply_updates(model, updates), new, moments

    moments, losses = SGD.init(eqx.filter(model, eqx.is_inexact_array)), []
    for key in jax.random.split(KEY, STEPS):
        value, model, state, moments = step(model, state, moments, key)
        losses.append(value)
    return losses, (model, state)


@pytest.mark.exhaustive
def test_it_trains_like_the_original_and_each_loads_the_others_checkpoint():
    model, state = eqx.nn.make_with_state(Net)()
    starts = (fuse(model), state), (model, state)
    runs = [train(*start) for start in starts]
    assert_trains_alike(*((losses, arrays(end)) for losses, end in runs))
    outputs = []
    for (_, end), like in zip(runs, starts[::-1], strict=True):
        eqx.tree_serialise_leaves(file := io.BytesIO(), end)
        model, state = eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), like)
        outputs.append(eqx.filter_jit(apply)(eqx.nn.inference_mode(model), state)[0])
    assert_close(*outputs, floor=1)


@pytest.mark.exhaustive
def test_its_norms_are_on_the_kernels(kernels):
    model, state = eqx.nn.make_with_state(fuse(Net))()
    assert_on_kernels(apply, model, state)
    assert layers(model.encode, X[0]) == ["layer_norm"]


@pytest.mark.exhaustive
def test_an_eager_call_uses_up_its_state_as_the_original_does():
    model, state = eqx.nn.make_with_state(Net)()
    model = eqx.nn.inference_mode(model)
    want, state = model(X[0], state, None)
    got, state = fuse(model)(X[0], state, None)
    assert_close(got, want, floor=1)
    assert_close(model(X[0], state, None)[0], want)


@pytest.mark.parametrize(
    "duplicate", [*COPIES, fuse, lambda m: eqx.tree_at(lambda m: m.bias, m, m.bias)]
)
@pytest.mark.exhaustive
def test_a_copy_is_fused(duplicate):
    model = eqx.nn.LayerNorm(8)
    twin = duplicate(fuse(model))
    assert isinstance(twin, eqx.nn.LayerNorm) and type(twin) is type(fuse(model))
    assert jax.tree.leaves_with_path(twin)[0][0] == jax.tree.leaves_with_path(model)[0][0]
    assert_close(twin(X[0]), model(X[0]), floor=1)


def test_it_has_the_gradients_of_the_original():
    model = eqx.nn.LayerNorm(8)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda model: error(jax.vmap(model)(X))))
    assert_close(arrays(gradient(fuse(model))), arrays(gradient(model)), floor=1)


@pytest.mark.exhaustive
def test_it_exports():
    assert_exports(jax.vmap(fuse(eqx.nn.LayerNorm(8))), jax.vmap(eqx.nn.LayerNorm(8)))


@pytest.mark.parametrize("wrap", [lambda net: net.encode, lambda net: eqx.filter_jit(net.norm)])
@pytest.mark.exhaustive
def test_a_method_or_a_transformed_module_still_trains(wrap):
    gradient = eqx.filter_grad(lambda model: error(model(X[0])))
    model = wrap(eqx.nn.make_with_state(Net)()[0])
    assert_close(arrays(gradient(fuse(model))), arrays(gradient(model)), floor=1)
    assert layers(fuse(model), X[0]) == ["layer_norm"]
