"""The weight wrappers ask a kernel's layer which axes are its output features."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close

import jaxnorm.linen
import jaxnorm.nnx

KEY, ONES = jax.random.key(0), jnp.ones((2, 4, 4))
TRANSPOSED = {"kernel_size": (1,), "transpose_kernel": True}


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        lifted = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
        return lifted(3)(x)


class Outer(nn.Module):
    """The layers are made here, so their variables lie outside the wrapped module."""

    @nn.compact
    def __call__(self, x):
        layers = [nn.jit(nn.DenseGeneral)((2, 3)), nn.DenseGeneral(5, axis=(-2, -1))]
        return jaxnorm.linen.WeightStandardization(nn.Sequential(layers))(x)


LINEN = {
    "general": nn.DenseGeneral((2, 3)),
    "batched": nn.DenseGeneral(3, batch_dims=(0,)),
    "transposed": nn.ConvTranspose(3, **TRANSPOSED),
    "local": nn.ConvLocal(3, (2,), padding="VALID"),
    "einsum": nn.Einsum((3, 4), "...i, oi -> ...o"),
    "attention": nn.MultiHeadAttention(2),
    "stack": Stack(),
}
NNX = {
    "general": lambda rngs: nnx.LinearGeneral(4, (2, 3), rngs=rngs),
    "transposed": lambda rngs: nnx.ConvTranspose(4, 3, **TRANSPOSED, rngs=rngs),
    "einsum": lambda rngs: nnx.Einsum("b...i,ib...->b...", (4, 2, 4), rngs=rngs),
    "attention": lambda rngs: nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs),
}


@pytest.mark.pairwise(most=3)
@pytest.mark.parametrize("name", ["outer", *LINEN])
def test_linen_standardization_sends_a_constant_to_zero(name):
    wrap = jaxnorm.linen.WeightStandardization
    model = Outer() if name == "outer" else wrap(LINEN[name], use_scale=True)
    y = jax.jit(lambda: model.apply(model.init(KEY, ONES), ONES))()
    assert_close(y, np.zeros(y.shape), floor=1)


@pytest.mark.pairwise(most=2)
@pytest.mark.parametrize("name", NNX)
def test_nnx_standardization_sends_a_constant_to_zero(name):
    def run():
        rngs = nnx.Rngs(0)
        return jaxnorm.nnx.WeightStandardization(NNX[name](rngs), use_scale=True, rngs=rngs)(ONES)

    y = jax.jit(run)()
    assert_close(y, np.zeros(y.shape), floor=1)


def test_spectral_norm_bounds_the_layers_own_matrix():
    @jax.jit
    def matrices():
        layer = nn.Sequential([lambda x: nn.DenseGeneral((2, 3), use_bias=False)(x)])
        wrapper, x, rngs = jaxnorm.linen.SpectralNorm(layer, n_steps=99), jnp.eye(4), nnx.Rngs(0)
        first = wrapper.apply(wrapper.init(KEY, x, update_stats=False), x, update_stats=False)
        return first, jaxnorm.nnx.SpectralNorm(NNX["transposed"](rngs), n_steps=99, rngs=rngs)(x)

    for matrix in matrices():
        assert_close(np.float32(np.linalg.norm(np.float64(matrix).reshape(4, -1), 2)), 1.0)


def test_a_layer_that_cannot_tell_is_refused():
    wrapper = jaxnorm.linen.WeightStandardization(nn.Einsum((3, 4)))
    with pytest.raises(ValueError, match=r"cannot tell.*Pass feature_axes"):
        jax.eval_shape(lambda: wrapper.init(KEY, ONES, "abi,oi->abo"))
    bridged = nnx.bridge.ToLinen(nnx.LinearGeneral, args=(4, (2, 3)))
    with pytest.raises(ValueError, match=r"cannot tell.*Pass feature_axes"):
        jax.eval_shape(jaxnorm.linen.WeightStandardization(bridged).init, KEY, ONES)
    bridged = nnx.bridge.ToNNX(LINEN["general"], rngs=nnx.Rngs(0)).lazy_init(ONES)
    with pytest.raises(ValueError, match=r"cannot tell.*Pass feature_axes"):
        jaxnorm.nnx.WeightStandardization(bridged)(ONES)


@pytest.mark.pairwise(most=2)
@pytest.mark.parametrize("name", ["WeightStandardization", "SpectralNorm"])
@pytest.mark.parametrize("kind", ["general", "transposed"])
def test_what_was_stored_for_the_last_axis_gives_its_old_outputs(name, kind):
    saved = pickle.loads((Path(__file__).with_name("saved") / "0.4.0-wrappers.pickle").read_bytes())
    x, (model, variables, y), (layer, nnx_y) = saved["x"], *saved[name, kind]
    call = {"update_stats": False} if name == "SpectralNorm" else {}

    def outputs(model, layer):
        return model.apply(variables, x, **call), layer(x, **call)

    def loaded(**options):
        rngs = nnx.Rngs(1)
        fresh = getattr(jaxnorm.nnx, name)(nnx.clone(layer.layer_instance), **options, rngs=rngs)
        nnx.update(fresh, nnx.state(layer))
        return getattr(jaxnorm.linen, name)(model.layer_instance, **options), fresh

    assert_close(outputs(model, layer), (y, nnx_y))
    if name == "SpectralNorm":
        assert_close(outputs(*loaded()), (y, nnx_y))
    else:
        assert_close(outputs(*loaded(use_scale=True, feature_axes=-1)), (y, nnx_y))
    if (name, kind) == ("WeightStandardization", "general"):
        model, layer = loaded(use_scale=True)
        for run in (lambda: model.apply(variables, x), lambda: layer(x)):
            with pytest.raises(ValueError, match="pass feature_axes=-1"):
                run()
