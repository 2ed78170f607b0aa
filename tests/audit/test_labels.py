"""`jaxnorm.param_labels` goes by what a parameter does. Here a name's first letter tells that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mistakes import length, mean, rms

import jaxnorm
import jaxnorm.linen

X, STATS = jnp.ones((2, 6, 8)), jaxnorm.init_stats(8)
LABELS = {"s": "norm_scale", "b": "norm_bias", "o": "other"}
SHAPES = {"kernel": (8, 8), "positions": (6, 8), "stack": (3, 8), "example": (6, 8), "one": ()}


def standard(x, axis=-1):
    return (x - mean(x, axis)) * lax.rsqrt(x.var(axis, keepdims=True) + 1e-5)


def folded(x, m, v, scale, bias):
    inverse = lax.rsqrt(v + 1e-5) * scale
    return x * inverse + (bias - m * inverse)


def stacked(p, x):
    return lax.scan(lambda x, p: (rms(x) * p[0] + p[1], None), x, (p["s_stack"], p["b_stack"]))[0]


def indexed(p, x):
    return lax.fori_loop(0, x.argmax(), lambda i, x: rms(x) * p["s_stack"][i], x)


def adaptive(p, x):
    scale = x[:, :1] @ p["o_kernel"] + p["o"]
    return standard(x) * (1 + scale) + (x[:, :1] @ p["o2_kernel"] + p["o2"])


def renorm(p, x):
    m, deviation = mean(x, 0), jnp.sqrt(x.var(0) + 1e-5)
    r = lax.stop_gradient(jnp.clip(deviation / jnp.sqrt(STATS.var + 1e-5), 0.5, 2))
    return ((x - m) / deviation * r + lax.stop_gradient(m)) * p["s"] + p["b"]


@jax.custom_vjp
def with_own_rule(x, scale):
    return rms(x) * scale


with_own_rule.defvjp(lambda x, scale: (with_own_rule(x, scale), scale), lambda s, dy: (dy, s))


def ours(p, x, layer=jaxnorm.batch_norm, **options):
    return layer(x, p["s"], p["b"], STATS, **options)


def modulated(p, x):
    shift = x[:, :1] @ p["o_kernel"] + p["o"]
    variables = {"params": {"scale": p["s"], "bias": p["b"]}}
    return jaxnorm.linen.LayerNorm().apply(variables, x, modulation=(shift, shift))


MODELS = {
    "plain": lambda p, x: standard(x @ p["o_kernel"] + p["o"]) * p["s"] + p["b"],
    "one plus scale": lambda p, x: rms(x).astype("float16") * (1 + p["s"].astype("float16")),
    "scale first": lambda p, x: p["s"] * (x - mean(x)) / (x.std(-1, keepdims=True) + 1e-6) + p["b"],
    "scale before the norm": lambda p, x: rms(x * p["o"]),
    "folded": lambda p, x: folded(x, mean(x), x.var(-1, keepdims=True), p["s"], p["b"]),
    "evaluating": lambda p, x: folded(x, STATS.mean, STATS.var, p["s"], p["b"]),
    "groups": lambda p, x: standard(x.reshape(2, 6, 2, 4), (1, 3)) + p["b"].reshape(2, 4),
    "einsum": lambda p, x: jnp.einsum("btd,d->btd", rms(x), p["s"]),
    "scalar": lambda p, x: p["s_one"] * x / length(x),
    "whole examples": lambda p, x: standard(x, (1, 2)) + p["b_example"],
    "masked": lambda p, x: jnp.where(x > 0, rms(x), 0) * (x < 9) * p["s"],
    "kept": lambda p, x: x * lax.rsqrt(lax.stop_gradient(mean(x * x)) + p["o_one"]) * p["s"],
    "renorm": renorm,
    "scan": stacked,
    "while": indexed,
    "jit and cond": lambda p, x: lax.cond(x.sum() > 0, jax.jit(lambda: rms(x) * p["s"]), lambda: x),
    "a rule of its own": lambda p, x: with_own_rule(x, p["s"]),
    "weight decay": lambda p, x: (rms(x) * p["s"]).sum() + p["s"] @ p["s"],
    "positions": lambda p, x: rms(x) * p["s"] + p["o_positions"],
    "positions, no scale": lambda p, x: standard(x) + p["o_positions"][None],
    "after the bias": lambda p, x: (standard(x) * p["s"] + p["b"]) * p["o"] + p["o2"],
    "layer scale": lambda p, x: x + rms(x) * p["s"] * p["o"],
    "after a relu": lambda p, x: jax.nn.relu(rms(x)) * p["o"] + p["o2"],
    "after a skip": lambda p, x: rms(x) + x + p["o"],
    "head": lambda p, x: rms(x) @ p["o"] + p["o_one"],
    "adaptive": adaptive,
    "standardized kernel": lambda p, x: x @ (standard(p["o_kernel"], 0) * p["o"]) + p["o2"],
    "learned queries": lambda p, x: x @ (rms(p["o_example"]) * p["s"] @ p["o_kernel"]).T,
    "noise": lambda p, x: x * jnp.sqrt(STATS.var + 1e-6) * p["o"] + p["o2"],
    "soft sign": lambda p, x: x * lax.rsqrt(x * x + 0.5) * p["o"],
    "predicted variance": lambda p, x: x * lax.rsqrt(jnp.exp(x) + 1e-6) + p["o"],
    "degrees": lambda p, x: x * lax.rsqrt(x.sum(1, keepdims=True) + 1e-6) + p["o"],
    "ours": lambda p, x: ours(p, x, training=True),
    "ours, evaluating": lambda p, x: ours(p, x, training=False),
    "our renorm": lambda p, x: ours(p, x, jaxnorm.batch_renorm, training=True, rmax=2, dmax=2),
    "ours, modulated": modulated,
    "ours, then a scale": lambda p, x: jaxnorm.rms_norm(x) * p["s"],
    "our l2": lambda p, x: jaxnorm.l2_normalize(x) * p["s"],
    "our weight norm": lambda p, x: x @ jaxnorm.weight_norm(p["o_kernel"], p["o"]),
}


class Parameters(dict):
    def __missing__(self, name):
        with jax.ensure_compile_time_eval():
            return self.setdefault(name, jnp.ones(SHAPES.get(name.partition("_")[2], 8)))


def assert_labelled_by_name(model):
    params = Parameters()  # the model makes each one by asking for it
    jax.eval_shape(lambda x: model(params, x), X)
    expected = {name: LABELS[name[0]] for name in params}
    assert jaxnorm.param_labels(model, dict(params), X) == expected


@pytest.mark.parametrize("name", MODELS)
def test_labels(name):
    assert_labelled_by_name(MODELS[name])


@pytest.mark.parametrize("backend", ["xla", "autodiff"])
@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith("our")])
@pytest.mark.pairwise(most=2)
def test_our_layers_on_other_backends(name, backend):
    assert_labelled_by_name(jaxnorm.use_backend(backend)(MODELS[name]))


def test_leaves_that_are_shared_unused_or_no_arrays():
    ones = jnp.ones(8)
    params = [ones, ones, ones, "relu", 2.0]
    labels = jaxnorm.param_labels(lambda p, x: rms(x) * p[0] + p[1], params, ones)
    assert labels == ["norm_scale", "norm_bias", "other", "other", "other"]


UNCLEAR = {
    "is both a scale and a bias": lambda p, x: rms(x) * p[0] + p[1],
    "is a kernel too": lambda p, x: (rms(x) * p[0]) @ p,
    "goes into pure_callback": lambda p, x: jax.pure_callback(np.multiply, x, x, p[0]),
}


@pytest.mark.parametrize("words", UNCLEAR)
def test_it_raises_where_it_cannot_tell(words):
    line = UNCLEAR[words].__code__.co_firstlineno
    with pytest.raises(ValueError, match=f"{words}.* at .*test_labels.py:{line}"):
        jaxnorm.param_labels(UNCLEAR[words], jnp.ones((8, 8)), X)
