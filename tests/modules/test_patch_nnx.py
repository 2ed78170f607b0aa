"""`jaxnorm.nnx.patch`, against the model that it was given."""

import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close, draw

import jaxnorm
from jaxnorm.nnx import param_labels, patch, recalibrate

X = draw(0, (2, 3, 4), mean=1)


def ramp(key, shape, dtype=jnp.float32):
    return draw(1, shape, dtype)


def build(cls, *args, **options):
    return cls(4, *args, scale_init=ramp, rngs=nnx.Rngs(0), **options)


def count(model):
    """How many norms run as ours."""
    return len(jaxnorm.explain(lambda x: nnx.clone(model)(x), X))


def results(model):
    def run(x):
        copy = nnx.clone(model)
        return copy(x), nnx.to_pure_dict(nnx.state(copy, nnx.Not(nnx.RngState)))

    return jax.jit(run)(X)


class Everything(nnx.Module):
    def __init__(self):
        self.stack = nnx.vmap(lambda: build(nnx.RMSNorm), axis_size=2)()
        self.attention = nnx.MultiHeadAttention(
            1, 4, normalize_qk=True, decode=False, kernel_init=ramp, rngs=nnx.Rngs(0)
        )
        self.others = nnx.List([build(nnx.GroupNorm, 2), build(nnx.InstanceNorm, epsilon=0.1)])
        self.batch = build(nnx.BatchNorm, momentum=0.5)
        linen = nn.Sequential((nn.LayerNorm(scale_init=ramp),))
        self.bridge = nnx.bridge.ToNNX(linen, rngs=nnx.Rngs(0)).lazy_init(X)

    def __call__(self, x):
        step = nnx.remat(lambda x, layer: x + layer(x))
        x = nnx.scan(step, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)
        x += nnx.vmap(lambda layer, x: layer(x))(self.stack, x)
        x += nnx.jit(lambda layer, x: layer(x))(self.bridge, x) + self.attention(x)
        return self.batch(x + sum(layer(x) for layer in self.others))


class Handwritten(nnx.Module, pytree=False):
    def __init__(self):
        self.weight = nnx.Param(draw(2, (4,)))

    def __call__(self, x):
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * (1 + self.weight[...])


def adapter(layer, x):
    return jaxnorm.rms_norm(x, layer.weight[...], scale_offset=1)


class Extended(nnx.LayerNorm):
    def width(self):
        return self.num_features


class OwnCall(nnx.LayerNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Colliding(nnx.LayerNorm):
    activation = "relu"


class Biased(nnx.RMSNorm):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.bias = nnx.Param(jnp.ones(4))


def test_transforms_attention_and_a_bridge():
    model = Everything()
    patched = patch(model)
    assert (count(patched), count(model)) == (8, 0)
    assert_close(results(patched), results(model), floor=1)
    states = [nnx.to_flat_state(nnx.state(m)) for m in (patched, model)]
    assert [(path, id(v)) for path, v in states[0]] == [(path, id(v)) for path, v in states[1]]


def test_a_model_that_is_a_norm_trains_the_shared_variables():
    model = build(nnx.BatchNorm, momentum=0.5, use_running_average=True)
    patched = patch(model)
    patched.train()
    nnx.jit(lambda layer: layer(X))(patched)
    assert type(patched) is jaxnorm.nnx.BatchNorm and type(model) is nnx.BatchNorm
    assert model.use_running_average
    assert_close(model.mean[...], X.mean((0, 1)) / 2)


def test_adapters_subclasses_pickling_and_patching_twice():
    model = nnx.Sequential(Handwritten(), build(Extended), build(nnx.RMSNorm))
    patched = patch(model, adapters={Handwritten: adapter})
    assert patched.layers[1].width() == 4 and jax.tree_util.all_leaves([patched.layers[0]])
    for again in (patch(patched), patch(patched, adapters={Handwritten: adapter})):
        assert nnx.graphdef(again) == nnx.graphdef(patched)
    restored = pickle.loads(pickle.dumps(patched))
    assert (count(model), count(patch(model)), count(restored)) == (0, 2, 3)
    assert_close(results(restored), results(model), floor=1)


def test_adapters_cross_a_bridge():
    model = nnx.bridge.to_linen(Handwritten, skip_rng=True)
    model = nnx.bridge.ToNNX(model, rngs=nnx.Rngs(0)).lazy_init(X)
    assert count(patch(model, adapters={Handwritten: adapter})) == 1


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (OwnCall, {}),
        (Colliding, {}),
        (Biased, {}),
        (nnx.LayerNorm, {"reduction_axes": (2, -1)}),
        (nnx.GroupNorm, {"num_groups": 2, "reduction_axes": (2,)}),
        (nnx.BatchNorm, {"momentum": 1.5}),
    ],
)
def test_what_cannot_be_served_stays_and_warns(cls, options):
    with pytest.warns(UserWarning, match="has no norm that jaxnorm can run"):
        assert type(patch(build(cls, **options))) is cls


def test_recalibrate_and_labels():
    model = build(nnx.BatchNorm, use_running_average=True)
    recalibrate(patch(model), [X[:1], X[1:]])
    assert_close([model.mean[...], model.var[...]], [X.mean((0, 1)), X.var((0, 1))])
    assert dict(param_labels(patch(model))) == {"scale": "norm_scale", "bias": "norm_bias"}


def test_a_linen_model_is_refused():
    with pytest.raises(TypeError, match=r"use jaxnorm\.linen\.patch"):
        patch(nn.LayerNorm())
