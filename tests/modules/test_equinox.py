"""The Equinox layers against Equinox's own."""

import io
import pickle
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, draw, has_kernels

import jaxnorm
import jaxnorm.equinox as ours

pytestmark = pytest.mark.pairwise
KEY = jax.random.key(0)


class Cnn(eqx.Module):
    layers: eqx.nn.Sequential

    def __init__(self, norms, mode):
        conv = partial(eqx.nn.Conv2d, 4, 4, 3, padding=1, use_bias=False, key=KEY)
        batch_norm, tanh = (
            norms.BatchNorm(4, "batch", momentum=0.7, mode=mode),
            eqx.nn.Lambda(jnp.tanh),
        )
        self.layers = eqx.nn.Sequential([conv(), batch_norm, tanh, conv(), norms.GroupNorm(2, 4)])

    def __call__(self, x, state):
        return self.layers(x, state)


class Transformer(eqx.Module):
    before: eqx.Module
    attention: eqx.nn.MultiheadAttention
    after: eqx.Module

    def __init__(self, norms):
        self.before, self.after = norms.LayerNorm(8), norms.RMSNorm(8, eps=0.1)
        self.attention = eqx.nn.MultiheadAttention(2, 8, key=KEY)

    def __call__(self, x, state):
        h = jax.vmap(self.before)(x)
        return jax.vmap(self.after)(x + self.attention(h, h, h)), state


MODELS = {
    "batch": (partial(Cnn, mode="batch"), (6, 4, 5, 5)),
    "ema": (partial(Cnn, mode="ema"), (6, 4, 5, 5)),
    "transformer": (Transformer, (3, 5, 8)),
}


def over_batch(model, x, state):
    return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)


def train(model, state, shape):
    optimizer = optax.sgd(0.5)

    @eqx.filter_jit
    def step(model, state, x):
        def loss(model, state):
            y, state = over_batch(model, x, state)
            return jnp.mean((y - draw(9, shape)) ** 2), state

        (value, state), grads = eqx.filter_value_and_grad(loss, has_aux=True)(model, state)
        updates, _ = optimizer.update(grads, optimizer.init(grads))
        return eqx.apply_updates(model, updates), state, value

    losses = []
    for seed in range(3):
        model, state, loss = step(model, state, draw(seed, shape, mean=0.5))
        losses.append(loss)
    return model, state, losses


def through_a_file(source, target):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, source)
    return eqx.tree_deserialise_leaves(io.BytesIO(file.getvalue()), target)


@pytest.mark.parametrize("name", MODELS)
def test_training_evaluation_and_files(name):
    make, shape = MODELS[name]
    fresh = [eqx.nn.make_with_state(make)(norms) for norms in (ours, eqx.nn)]
    with jaxnorm.use_backend("cpu" if has_kernels() else "auto"):
        *trained, losses = train(*fresh[0], shape)
    *theirs, expected = train(*fresh[1], shape)
    assert_close(losses, expected)
    arrays = [jax.tree.leaves(eqx.filter(tree, eqx.is_array)) for tree in (trained, theirs)]
    assert_close(*arrays, floor=0.1)

    def evaluate(model, state):
        return eqx.filter_jit(over_batch)(eqx.nn.inference_mode(model), draw(5, shape), state)[0]

    assert_close(
        evaluate(*through_a_file(theirs, trained)), evaluate(*through_a_file(trained, theirs))
    )


@pytest.mark.pairwise(most=6)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "complex64"])
@pytest.mark.parametrize(
    "make",
    [
        lambda norms: norms.LayerNorm((4, 6), use_bias=False),
        lambda norms: norms.RMSNorm((4, 6), use_weight=False),
        lambda norms: norms.GroupNorm(2, channelwise_affine=False),
        lambda norms: norms.GroupNorm(4, 4, eps=0.5),
    ],
    ids=["layer", "rms", "bare group", "group"],
)
def test_options_and_dtypes(make, dtype):
    x = (draw(0, (4, 6)) * 3).astype(dtype)
    layer, theirs = (jax.tree.map(lambda p: p + draw(1, p.shape), make(n)) for n in (ours, eqx.nn))
    y, state = jax.jit(lambda x: layer(x, None, key=KEY))(x)
    assert state is None
    assert_close(y, jax.jit(lambda x: theirs(x))(x))


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_a_batch_that_is_not_finite_changes_no_state(mode):
    layer, state = eqx.nn.make_with_state(ours.BatchNorm)(2, "batch", mode=mode)
    before = jax.tree.leaves(state)
    y, state = eqx.filter_jit(over_batch)(layer, jnp.array([[1.0, 2.0], [np.inf, 3.0]]), state)
    assert not np.isfinite(y[:, 0]).any()
    np.testing.assert_equal(*jax.device_get((jax.tree.leaves(state), before)))


def test_every_layer_is_one_kernel(kernels):
    for name in ("batch", "transformer"):
        make, shape = MODELS[name]
        model, state = eqx.nn.make_with_state(make)(ours)
        choices = jaxnorm.explain(over_batch, model, draw(0, shape), state)
        assert [choice.backend for choice in choices] == ["cpu", "cpu"]


def test_patch_keeps_leaves_and_state():
    model, state = eqx.nn.make_with_state(Cnn)(eqx.nn, "batch")
    patched = ours.patch(model)
    assert [type(patched.layers[i]) for i in (1, 4)] == [ours.BatchNorm, ours.GroupNorm]
    assert type(model.layers[1]) is eqx.nn.BatchNorm
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (patched, model)), strict=True))
    assert len(jaxnorm.explain(over_batch, patched, draw(0, (6, 4, 5, 5)), state)) == 2
    assert type(pickle.loads(pickle.dumps(patched.layers[4]))) is ours.GroupNorm


def test_patch_says_what_it_leaves():
    class Doubled(eqx.nn.LayerNorm):
        def __call__(self, x):
            return 2 * super().__call__(x)

    with pytest.warns(match=r"model\[1\] \(Doubled\) stay Equinox's"):
        assert list(map(type, ours.patch([eqx.nn.LayerNorm(2), Doubled(2)])))[1] is Doubled
    with pytest.warns(match="none of Equinox's norms"):
        ours.patch(eqx.nn.Identity())


def test_a_wrong_shape_names_the_layer():
    with pytest.raises(ValueError, match=r"LayerNorm.*vmap"):
        ours.LayerNorm(4)(jnp.ones((2, 4)))


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("weight", [jnp.full(4, 1 + 2j), jnp.array([2.0]), jnp.array(2.0)])
@pytest.mark.parametrize("make", [eqx.nn.LayerNorm, eqx.nn.RMSNorm])
def test_complex_weights_and_weights_that_broadcast(make, weight):
    layer, x = eqx.tree_at(lambda layer: layer.weight, make(4), weight), jnp.arange(4.0)
    assert_close(ours.patch(layer)(x), layer(x))


def test_corrected_statistics_do_not_overflow_float16():
    layer, state = eqx.nn.make_with_state(jaxnorm.equinox.BatchNorm)(
        1, "batch", mode="batch", dtype=jnp.float16
    )
    x = jnp.array([[-400], [400]], "float16")
    _, state = jax.vmap(layer, (0, None), (0, None), axis_name="batch")(x, state)
    assert_close(layer(x[1], state, inference=True)[0], np.ones(1), dtype="float16")


def test_a_momentum_out_of_range_is_refused():
    make = eqx.nn.make_with_state(jaxnorm.equinox.BatchNorm)
    layer, state = make(1, "batch", mode="ema", momentum=9.9)
    with pytest.raises(ValueError, match=r"momentum is 9\.9"):
        jax.vmap(layer, (0, None), (0, None), axis_name="batch")(jnp.ones((2, 1)), state)
