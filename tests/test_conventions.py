"""The options that shape the parameters and fuse the neighbours, against their formulas."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from plain import STATS, standardize
from support import assert_close, draw

import jaxnorm

pytestmark = pytest.mark.pairwise(most=2)

SHAPE = (3, 5, 16)


def rms(x):
    return x / jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def in_groups(x):
    return standardize(x.reshape(3, 5, 2, 8), (1, 3), 1e-6).reshape(x.shape)


# Ours, and the normalized value.
LAYERS = {
    "layer": (jaxnorm.layer_norm, lambda x: standardize(x, -1, 1e-6)),
    "rms": (jaxnorm.rms_norm, rms),
    "group": (partial(jaxnorm.group_norm, num_groups=2), in_groups),
    "instance": (jaxnorm.instance_norm, lambda x: standardize(x, 1, 1e-6)),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def assert_same_function(ours, plain, *args):
    """In values and in every gradient, on every backend."""

    def observe(function):
        y, pullback = jax.vjp(function, *args)
        return y, pullback(jax.tree.map(jnp.cos, y))

    backends = [jaxnorm.use_backend(name, fallback=True) for name in ("cpu", "xla", "autodiff")]
    want, got = jax.jit(lambda: (observe(plain), [b(observe)(ours) for b in backends]))()
    assert_close(got, [want] * 3, 1e-10)


def arrays(*shapes):
    return [draw(seed, shape, "float64") for seed, shape in enumerate(shapes)]


@every_layer
@pytest.mark.parametrize(
    ("scale", "bias", "activation"),
    [((16,), (16,), "relu"), ((3, 1, 16), (16,), "silu"), ((1, 5, 16), SHAPE, None)],
    ids=str,
)
def test_everything_at_once(name, scale, bias, activation, x64):
    layer, normalized = LAYERS[name]

    def ours(x, scale, bias, skip):
        return layer(x, scale, bias=bias, skip=skip, activation=activation, scale_offset=1.0)

    def plain(x, scale, bias, skip):
        z = normalized(x) * (scale + 1) + bias + skip
        return getattr(jax.nn, activation)(z) if activation else z

    assert_same_function(ours, plain, *arrays(SHAPE, scale, bias, SHAPE))


@pytest.mark.parametrize("cast", [False, True])
def test_residual_then_skip_then_activation(cast, x64):
    def ours(x, residual, scale, bias, skip):
        options = dict(bias=bias, skip=skip, activation="silu", cast_before_scale=cast)
        return jaxnorm.add_rms_norm(x, residual, scale, **options)

    def plain(x, residual, scale, bias, skip):
        return jax.nn.silu(rms(x + residual) * scale + bias + skip), x + residual

    assert_same_function(ours, plain, *arrays(SHAPE, SHAPE, (3, 1, 16), (16,), SHAPE))


@pytest.mark.parametrize("options", [{}, dict(training=False), dict(virtual_batch_size=2)], ids=str)
@pytest.mark.parametrize("limits", [{}, dict(rmax=1.5, dmax=0.5)], ids=["batch", "renorm"])
def test_batch_layers_take_a_skip(options, limits, x64):
    function = jaxnorm.batch_renorm if limits else jaxnorm.batch_norm
    layer = partial(function, stats=STATS, **{"training": True} | options | limits)

    def ours(x, scale, bias, skip):
        return layer(x, scale, bias, skip=skip, activation="relu")[0]

    def unfused(x, scale, bias, skip):
        return jax.nn.relu(layer(x, scale, bias)[0] + skip)

    assert_same_function(ours, unfused, *arrays((4, 3, 8), (8,), (8,), (4, 3, 8)))


@every_layer
def test_they_run_on_the_kernels(name, kernels):
    x, per_example = jnp.ones(SHAPE, "bfloat16"), jnp.ones((3, 1, 16))
    options = dict(bias=per_example, scale_offset=1, skip=x, activation="relu", mask=x[..., :1] > 0)
    casts = [{}, dict(cast_before_scale=True)] if name in ("layer", "rms") else [{}]
    for cast in casts:
        (choice,) = jaxnorm.explain(LAYERS[name][0], x, per_example, **options | cast)
        assert choice.backend == "cpu"


def test_a_wider_skip_is_added_before_rounding(backend):
    x = np.array([1, 3], jnp.bfloat16)
    y = jaxnorm.layer_norm(x, jnp.full(2, 256.0), skip=np.array([256.25, -256.5]), epsilon=0)
    assert_close(y, np.array([0.25, -0.5]), dtype="bfloat16")


def test_the_offset_is_added_in_float32(backend):
    scale = np.array([2**-10, 2**-10], jnp.bfloat16)  # 1 + scale is 1 in bfloat16
    y = jaxnorm.rms_norm(np.array([1.0, -1.0]), scale, scale_offset=1, epsilon=0)
    assert_close(y, np.array([1, -1]) * (1 + 2**-10))


def test_bfloat16_has_pytorchs_bits(backend):
    torch = pytest.importorskip("torch")
    x, weight = draw(0, (64, 576), "bfloat16", spread=3.0), draw(1, 576, "bfloat16", spread=0.5)
    xt, wt = (torch.from_numpy(np.asarray(a, "float32")).bfloat16() for a in (x, weight))
    h = xt.float() * torch.rsqrt(xt.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    formulas = {
        "llama": (dict(cast_before_scale=True), wt * h.bfloat16()),
        "gemma": (dict(scale_offset=1.0), (h * (1 + wt.float())).bfloat16()),
    }
    for (options, want), jit in itertools.product(formulas.values(), [jax.jit, lambda f: f]):
        y = jit(partial(jaxnorm.rms_norm, **options))(x, weight)
        assert y.dtype == "bfloat16"
        assert np.mean(np.asarray(y, "float32") == want.float().numpy()) > 0.99
    assert (
        np.mean(
            np.asarray(jaxnorm.rms_norm(x, weight), "float32")
            == formulas["llama"][1].float().numpy()
        )
        < 0.9
    )
