"""`param_labels`, in linen and in NNX."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.traverse_util import flatten_dict
from module_support import OURS

from jaxnorm import linen

X = jnp.ones((2, 3, 4))
SCALE, BIAS = "norm_scale", "norm_bias"


def decay_the_rest(labels):
    """With zero gradients, a step sets the `"other"` parameters to 0 and the scales to 2."""
    steps = {"other": -1.0, SCALE: 1.0, BIAS: 0.0}
    return optax.partition({k: optax.add_decayed_weights(v) for k, v in steps.items()}, labels)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        boxed = nn.with_partitioning(nn.initializers.ones, ("model",))
        return linen.LayerNorm(scale_init=boxed, name="renamed")(x), None


class Impostor(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x * self.param("scale", nn.initializers.ones, (4,))


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        metadata = {nn.PARTITION_NAME: "layers"}
        stack = nn.scan(nn.remat(Block), length=2, metadata_params=metadata, **lifted)
        x, _ = stack(name="stack")(x, None)
        x = nn.vmap(nn.GroupNorm, **lifted)(2, use_bias=False, name="flax")(x)
        x = Jitted(name="jitted")(Impostor(name="LayerNorm_0")(x))
        x = nn.Dropout(0.5, deterministic=not train)(x)
        return linen.BatchRenorm(not train, use_scale=False, axis_name="i", name="last")(x)


Jitted = nn.jit(linen.RMSNorm)


def test_linen():
    shapes = jax.eval_shape(lambda: Model().init(jax.random.key(0), X, train=True))
    variables = jax.tree.map(jnp.ones_like, shapes)
    params = variables["params"]
    labels = linen.param_labels(Model(), variables, X, train=True)
    assert flatten_dict(nn.unbox(labels), sep="/") == {
        "stack/renamed/scale": SCALE,
        "stack/renamed/bias": BIAS,
        "flax/scale": SCALE,
        "jitted/scale": SCALE,
        "LayerNorm_0/scale": "other",
        "last/bias": BIAS,
    }
    assert linen.param_labels(Model(), params, X, train=True) == labels

    optimizer, zeros = decay_the_rest(labels), jax.tree.map(jnp.zeros_like, params)
    updates = nn.unbox(optimizer.update(zeros, optimizer.init(params), params)[0])
    assert updates["stack"]["renamed"]["scale"].tolist() == [[1] * 4] * 2
    assert updates["LayerNorm_0"]["scale"].tolist() == [-1] * 4


def test_linen_model_that_is_a_norm():
    model = linen.InstanceNorm()
    labels = linen.param_labels(model, jax.eval_shape(model.init, jax.random.key(0), X), X)
    assert labels == {"scale": SCALE, "bias": BIAS}


def test_nnx():
    library, rngs = OURS["nnx"], nnx.Rngs(0)
    model = nnx.Dict(
        stack=nnx.vmap(lambda: library.BatchRenorm(4, rngs=nnx.Rngs(0)), axis_size=2)(),
        flax=nnx.InstanceNorm(4, use_bias=False, rngs=rngs),
        LayerNorm=nnx.Dict(scale=nnx.Param(jnp.ones(4))),
        rms=library.RMSNorm(4, rngs=rngs),
    )
    model.alias = model.rms.scale
    labels = library.param_labels(model)
    assert dict(nnx.to_flat_state(labels)) == {
        ("stack", "scale"): SCALE,
        ("stack", "bias"): BIAS,
        ("flax", "scale"): SCALE,
        ("LayerNorm", "scale"): "other",
        ("alias",): SCALE,
    }

    optimizer = nnx.Optimizer(model, decay_the_rest(labels), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.Param)))
    assert model.stack.scale[...].tolist() == [[2] * 4] * 2
    assert model.LayerNorm.scale[...].tolist() == [0] * 4


def test_nnx_with_a_filter_and_optimizer_state():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(OURS["nnx"].LayerNorm(4, rngs=rngs) for _ in range(2)))
    wrt = nnx.All(nnx.Param, nnx.PathContains(1))
    steps = {SCALE: optax.adam(0.5), BIAS: optax.sgd(0.25, momentum=0.9)}
    labels = OURS["nnx"].param_labels(model, wrt=wrt)
    optimizer = nnx.Optimizer(model, optax.partition(steps, labels), wrt=wrt)
    grads = jax.tree.map(jnp.ones_like, nnx.state(model, wrt))
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(model, optimizer)
    assert [round(float(layer.scale[0]), 4) for layer in model.layers] == [1, 0.5]
    assert [layer.bias[0] for layer in model.layers] == [0, -0.25]


class ByHand(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(jnp.zeros(4))

    def __call__(self, x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * (1 + self.gain[...])


def test_nnx_needs_inputs_for_a_norm_that_is_written_by_hand():
    model = nnx.Sequential(ByHand())
    with pytest.raises(ValueError, match=r"no norm layer.*param_labels\(model, x\)"):
        OURS["nnx"].param_labels(model)
    model.layers.append(nnx.BatchNorm(4, use_bias=False, rngs=nnx.Rngs(0)))
    model.uncalled = nnx.RMSNorm(4, rngs=nnx.Rngs(0))
    labels = nnx.to_flat_state(OURS["nnx"].param_labels(model, X))
    assert [label for _, label in labels] == [SCALE] * 3
    assert (model.layers[1].mean[...] == 0).all()


def test_the_bias_of_rms_norm():
    model = linen.RMSNorm(use_bias=True)
    variables = jax.eval_shape(model.init, jax.random.key(0), X)
    assert linen.param_labels(model, variables, X) == {"scale": SCALE, "bias": BIAS}
    layer = OURS["nnx"].RMSNorm(4, use_bias=True, rngs=nnx.Rngs(0))
    assert dict(OURS["nnx"].param_labels(layer)) == {"scale": SCALE, "bias": BIAS}


def test_a_norm_that_the_traced_call_skips_is_refused():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, *, train):
            return nn.LayerNorm(name="aux")(x) if train else nn.Dense(2)(x)

    x = jnp.ones((2, 2))
    variables = Model().init(jax.random.key(0), x, train=True)
    with pytest.raises(ValueError, match=r"aux may be norms.*train=True"):
        linen.param_labels(Model(), variables, x, train=False)
    bridge = nnx.bridge.ToNNX(Model(), rngs=nnx.Rngs(0)).lazy_init(x, train=True)
    with pytest.raises(ValueError, match="aux may be norms"):
        OURS["nnx"].param_labels(bridge)
