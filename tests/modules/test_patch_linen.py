"""`jaxnorm.linen.patch`, against the model that it was given."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from support import assert_close, draw

import jaxnorm
from jaxnorm.linen import LayerNorm, param_labels, patch, recalibrate

KEY = jax.random.key(0)
X = draw(0, (2, 3, 4), mean=1)
RANDOM = {"scale_init": nn.initializers.normal(1)}


def count(function, *args):
    """How many norms run as ours."""
    return len(jaxnorm.explain(function, *args))


def count_in(model, **keywords):
    return count(lambda x: model.init_with_output(KEY, x, **keywords), X)


def results(model):
    """The first variables, and then the output and the new statistics."""

    def run(x):
        variables = model.init(KEY, x)
        return variables, model.apply(variables, x, mutable=["batch_stats"])

    return jax.jit(run)(X)


def assert_same_results(patched, model):
    (variables, outputs), (expected_variables, expected) = results(patched), results(model)
    assert_close(variables, expected_variables, 0)
    assert_close(outputs, expected, floor=1)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.RMSNorm(**RANDOM)(x), None


Jitted = nn.jit(nn.LayerNorm)


class Lifted(nn.Module):
    @nn.compact
    def __call__(self, x):
        stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        x, _ = nn.scan(nn.remat(Step), length=2, **stacked)()(x, None)
        x += nn.remat(nn.LayerNorm)(**RANDOM)(x)
        x += nn.vmap(nn.GroupNorm, **stacked)(2, **RANDOM)(x)
        x += Jitted(**RANDOM)(x) + nn.InstanceNorm(epsilon=0.1, **RANDOM)(x)
        x += nn.MultiHeadDotProductAttention(1, normalize_qk=True)(x)
        x += nnx.bridge.to_linen(nnx.BatchNorm, 4, momentum=0.5, **RANDOM)(x)
        return nn.BatchNorm(False, momentum=0.5, **RANDOM)(x)


class Coder(nn.Module):
    head: nn.Module
    width: int = 4

    def setup(self):
        self.encoder = nn.Sequential([nn.Dense(self.width), nn.LayerNorm(**RANDOM)])

    def __call__(self, x):
        return self.head(self.decode(self.encoder(x)))

    @nn.compact
    def decode(self, x):
        return nn.RMSNorm(**RANDOM)(x)


CODER = Coder(nn.GroupNorm(1))


class Handwritten(nn.Module):
    @nn.compact
    def __call__(self, x):
        gain = 1 + self.param("weight", nn.initializers.normal(1), x.shape[-1:])
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * gain


def adapter(layer, x):
    weight = layer.param("weight", nn.initializers.normal(1), x.shape[-1:])
    return jaxnorm.rms_norm(x, weight, scale_offset=1)


def test_lifted_transforms_attention_and_a_bridge():
    assert count_in(patch(Lifted())) == 9
    assert_same_results(patch(Lifted()), Lifted())


@pytest.mark.parametrize("cls", [nn.LayerNorm, nn.remat(nn.RMSNorm)])
def test_a_model_that_is_a_norm(cls):
    model = cls(epsilon=0.5, reduction_axes=(1, -1), **RANDOM)
    assert (count_in(patch(model)), count_in(model)) == (1, 0)
    assert_same_results(patch(model), model)


def test_every_way_in():
    model = patch(CODER)
    variables = jax.jit(CODER.init)(KEY, X)
    for method in ["decode", Coder.decode, model.decode, lambda m, x: m.encoder(x)]:
        assert count(partial(model.apply, method=method), variables, X) == 1
    bound = model.bind(variables)
    calls = [bound, bound.decode, bound.encoder, bound.encoder.layers[1], bound.head]
    assert [count(lambda x, call=call: call(x), X) for call in calls] == [3, 1, 1, 1, 1]
    original = CODER.bind(variables)
    assert count(lambda x: patch(original)(x), X) == 3
    assert count(lambda x: original.head(original(x)), X) == 0


def test_fields_clones_and_pickles():
    model = patch(CODER)
    assert isinstance(model, Coder) and repr(model) == repr(CODER)
    wider = model.clone(width=6)
    assert wider.width == 6 and count_in(wider) == 3
    stored = pickle.dumps(patch(nn.Sequential([Handwritten()]), adapters={Handwritten: adapter}))
    assert count_in(pickle.loads(stored)) == 1


def test_tables_and_intermediates_are_the_same():
    def intermediates(model):
        return jax.eval_shape(partial(model.init, capture_intermediates=True, mutable=True), KEY, X)

    assert intermediates(patch(CODER)) == intermediates(CODER)
    assert patch(CODER).tabulate(KEY, X) == CODER.tabulate(KEY, X)


def test_as_a_submodule():
    class Parent(nn.Module):
        wrap: object
        given: nn.Module

        def setup(self):
            self.made = self.wrap(nn.Sequential([nn.RMSNorm(**RANDOM)]))

        @nn.compact
        def __call__(self, x):
            inline = self.wrap(nn.LayerNorm(**RANDOM))
            return nn.LayerNorm(**RANDOM)(inline(x) + inline(self.made(x)) + self.given(x))

    assert count_in(Parent(patch, patch(CODER))) == 6  # all but the parent's own
    assert_same_results(Parent(patch, patch(CODER)), Parent(lambda model: model, CODER))


def test_caches_neither_hide_nor_leak_patching():
    @partial(jax.jit, static_argnums=0)
    def run(model, x):
        return model.init_with_output(KEY, x)

    model = nn.Sequential((Jitted(),))
    models = [model, patch(model), model, patch(model)]
    assert [count_in(m) for m in models] == [0, 1, 0, 1]
    assert [count(partial(run, m), X) for m in models] == [0, 1, 0, 1]
    assert patch(model) == patch(model) != model and hash(patch(model)) == hash(patch(model))
    traces = [str(jax.make_jaxpr(m.init_with_output)(KEY, X)) for m in models]  # none may warn
    assert ["jaxnorm" in trace for trace in traces] == [False, True, False, True]


def test_adapters_and_patching_twice():
    model = nn.Sequential((nn.remat(Handwritten)(), nn.LayerNorm()))
    adapted = patch(model, adapters={Handwritten: adapter})
    assert (count_in(patch(model)), count_in(adapted)) == (1, 2)
    assert patch(adapted) == adapted == patch(patch(model), adapters={Handwritten: adapter})
    assert_same_results(patch(adapted), model)


class OwnCall(nn.LayerNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Colliding(nn.LayerNorm):
    activation: str = "relu"


@pytest.mark.parametrize(
    "model",
    [
        nn.Dense(2),
        OwnCall(),
        Colliding(),
        nn.LayerNorm(epsilon=-1e-9),
        nn.LayerNorm(reduction_axes=(2, -1)),
        nn.BatchNorm(False, momentum=1.5),
        nn.BatchNorm(False, force_float32_reductions=False),
    ],
)
def test_what_cannot_be_served_stays_and_warns_once(model):
    patched = patch(model)
    with pytest.warns(UserWarning, match="has no norm that jaxnorm can run"):
        variables = jax.eval_shape(patched.init, KEY, X)
    traces = [jax.make_jaxpr(partial(m.apply, mutable=True)) for m in (patched, model)]
    assert str(traces[0](variables, X)) == str(traces[1](variables, X))


def test_our_own_layers_are_not_nothing():
    assert count_in(patch(LayerNorm(activation="relu"))) == 1


def test_recalibrate_and_labels():
    model = patch(nn.Sequential([nn.BatchNorm(True)]))
    variables = jax.jit(model.init)(KEY, X)
    stats = recalibrate(model, variables, [X[:1], X[1:]])["batch_stats"]["layers_0"]
    assert_close(stats, {"mean": X.mean((0, 1)), "var": X.var((0, 1))})
    labels = param_labels(model, variables, X)
    assert labels == {"layers_0": {"scale": "norm_scale", "bias": "norm_bias"}}


@pytest.mark.parametrize(
    ("model", "adapters", "message"),
    [
        (Coder, None, "must be an instance of flax.linen.Module"),
        (CODER, [adapter], "must map classes to functions"),
        (CODER, {"Handwritten": adapter}, "must be a linen or NNX module class"),
        (CODER, {Handwritten: None}, "the adapter for Handwritten is None"),
    ],
)
def test_bad_arguments(model, adapters, message):
    with pytest.raises(TypeError, match=message):
        patch(model, adapters=adapters)
