"""The modules' conventions and fused neighbours, against Flax's layers with those written out."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from module_support import FLAX, Layer, both_apis
from support import assert_close, draw

pytestmark = pytest.mark.pairwise(most=2)

X = draw(0, (3, 5, 4), mean=1.0)
STATELESS = {"LayerNorm": {}, "RMSNorm": {}, "GroupNorm": {"num_groups": 2}, "InstanceNorm": {}}
stateless = pytest.mark.parametrize("name", STATELESS)


def with_gradients(function, *args):
    return jax.jit(jax.value_and_grad(lambda args: jnp.sum(jnp.sin(function(*args)))))(args)


@both_apis
@stateless
def test_offset_modulation_skip_and_activation(api, name):
    options = STATELESS[name]
    extras = {"use_bias": True} if name == "RMSNorm" else {}
    layer = Layer(api, name, 4, scale_offset=1.0, activation="silu", **options, **extras)
    bare = {"use_scale": False} | ({} if name == "RMSNorm" else {"use_bias": False})
    flax = Layer("linen", name, library=FLAX, **options, **bare)

    def ours(x, params, stretch, shift, skip):
        return layer.apply({"params": params}, x, modulation=(stretch, shift), skip=skip)[0]

    def written_out(x, params, stretch, shift, skip):
        y = flax.apply({}, x)[0] * (1 + params["scale"]) + params["bias"]
        return nn.silu(y * (1 + stretch) + shift + skip)

    params = {"scale": draw(1, 4), "bias": draw(2, 4)}
    args = X, params, draw(3, (3, 1, 4)), draw(4, (3, 1, 4)), draw(5, X.shape)
    assert_close(with_gradients(ours, *args), with_gradients(written_out, *args), floor=1)


@both_apis
@pytest.mark.parametrize("cast", [False, True])
def test_modulation_without_parameters_and_by_halves(api, cast):
    layer = Layer(api, "LayerNorm", 4, use_scale=False, use_bias=False, cast_before_scale=cast)
    h, by = Layer("linen", "LayerNorm", library=FLAX).run(X)[0], draw(1, (3, 1, 4))
    assert_close(layer.run(X, modulation=(by, None))[0], h * (1 + by))
    assert_close(layer.run(X, modulation=(None, by))[0], h + by)


@both_apis
def test_batch_norm_takes_a_skip(api):
    y, after = Layer(api, "BatchNorm", 4, activation="relu").run(X, skip=-X)
    plain, expected = Layer(api, "BatchNorm", 4, library=FLAX).run(X)
    assert_close((y, after), (nn.relu(plain - X), expected))


@both_apis
@stateless
def test_the_default_gain_is_one(api, name):
    def scale(**options):
        return Layer(api, name, 4, **STATELESS[name], **options).init(X)["params"]["scale"]

    assert_close(scale(scale_offset=1.0), np.zeros(4))
    assert_close(scale(scale_offset=0.25), np.full(4, 0.75))
    assert_close(scale(scale_offset=1.0, scale_init=nn.initializers.ones), np.ones(4))


@both_apis
def test_casting_before_the_scale_rounds_twice(api):
    x, options = draw(0, (8, 64), "bfloat16"), {"dtype": jnp.bfloat16}
    scale = draw(1, 64, "bfloat16")
    h = np.asarray(Layer(api, "RMSNorm", 64, use_scale=False, **options).run(x)[0])
    y, _ = Layer(api, "RMSNorm", 64, scale_init=scale, cast_before_scale=True, **options).run(x)
    assert_close(y, h * np.asarray(scale), 0)


@both_apis
def test_a_wider_skip_or_modulation_widens_the_result(api):
    layer, x = Layer(api, "RMSNorm", 4, param_dtype=jnp.bfloat16), X.astype("bfloat16")
    for call, dtype in [
        ({}, "bfloat16"),
        ({"skip": X}, "float32"),
        ({"modulation": (X, X)}, "float32"),
    ]:
        assert jax.eval_shape(lambda call=call: layer.run(x, **call))[0].dtype == dtype


@both_apis
@pytest.mark.parametrize(
    ("modulation", "error", "message"),
    [
        (X[:2], TypeError, r"must be a pair \(scale, shift\)"),
        ((X[:, 0], None), ValueError, r"modulation's scale has shape \(3, 4\).*\(1, 1, 4\)"),
    ],
)
def test_bad_modulation(api, modulation, error, message):
    with pytest.raises(error, match=message):
        Layer(api, "LayerNorm", 4).run(X, modulation=modulation)


@pytest.mark.parametrize(("release", "count"), [("0.1.0", 8), ("0.2.0", 12), ("0.3.0", 15)])
def test_layers_that_an_earlier_release_pickled_still_run(release, count):
    saved = pickle.loads((Path(__file__).with_name("saved") / f"{release}-nnx.pickle").read_bytes())
    assert len(saved["layers"]) == count
    for layer, expected in zip(saved["layers"], saved["outputs"], strict=True):
        assert_close(nnx.jit(lambda layer, x: layer(x))(layer, saved["x"]), expected)
