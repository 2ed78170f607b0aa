"""`WeightNorm`, `SpectralNorm` and `WeightStandardization`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import assert_close, draw, with_grads

import jaxnorm.linen
import jaxnorm.nnx

pytestmark = pytest.mark.pairwise(most=2)

X, TARGET, KEY = draw(0, (4, 16)), draw(1, (4, 3)), jax.random.key(0)
WRAPPERS = {"WeightNorm": {}, "SpectralNorm": {}, "WeightStandardization": {"use_scale": True}}


@pytest.mark.parametrize(
    ("name", "options", "call"),
    [
        ("WeightNorm", {}, {}),
        ("WeightNorm", {"feature_axes": None, "variable_filter": ("kernel", "bias")}, {}),
        ("SpectralNorm", {}, {"update_stats": False}),
        ("SpectralNorm", {"n_steps": 3}, {"update_stats": True}),
    ],
    ids=str,
)
def test_linen_matches_flax(name, options, call):
    layer = nn.Conv(3, (2,), bias_init=nn.initializers.ones)
    ours, flax = (getattr(library, name)(layer, **options) for library in (jaxnorm.linen, nn))
    variables = jax.jit(lambda: flax.init(KEY, X, **call))()
    assert_close(jax.jit(lambda: ours.init(KEY, X, **call))(), variables)

    def run(wrapper):
        def apply(params):
            return wrapper.apply(variables | {"params": params}, X, mutable="batch_stats", **call)

        params = jax.tree.map(jnp.cos, variables["params"])
        return with_grads(lambda p: apply(p)[0], TARGET, params), jax.jit(apply)(params)[1]

    assert_close(run(ours), run(flax))


def test_linen_standardization_keeps_the_layers_checkpoint():
    class Model(nn.Module):
        wrap: bool

        @nn.compact
        def __call__(self, x):
            layer = nn.Dense(3)
            return (jaxnorm.linen.WeightStandardization(layer) if self.wrap else layer)(x)

    variables = Model(False).init(KEY, X)
    assert_close(Model(True).init(KEY, X), variables, tolerance=0)
    kernel = np.asarray(variables["params"]["Dense_0"]["kernel"], np.float64)
    expected = np.asarray(X) @ ((kernel - kernel.mean(0)) / np.sqrt(kernel.var(0) + 1e-5))
    assert_close(Model(True).apply(variables, X), expected)


def wrapped(library, name):
    layer = nnx.Linear(16, 3, rngs=nnx.Rngs(0))
    return getattr(library, name)(layer, rngs=nnx.Rngs(1), **WRAPPERS[name])


def snapshot(module):
    return jax.tree.map(np.array, nnx.state(module))


@pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm"])
def test_the_first_nnx_call_matches_flax(name):
    assert_close(wrapped(jaxnorm.nnx, name)(X), wrapped(nnx, name)(X))


@pytest.mark.parametrize("name", WRAPPERS)
def test_an_nnx_call_leaves_the_parameters_and_in_evaluation_all_state(name):
    wrapper = wrapped(jaxnorm.nnx, name)
    before = snapshot(wrapper.layer_instance)
    wrapper(X)
    assert_close(snapshot(wrapper.layer_instance), before, tolerance=0)
    wrapper.eval()
    before = snapshot(wrapper)
    assert_close(nnx.jit(lambda wrapper: wrapper(X))(wrapper), wrapper(X))
    assert_close(snapshot(wrapper), before, tolerance=0)


@pytest.mark.parametrize("name", WRAPPERS)
def test_nnx_trains_the_layer_and_the_scale(name):
    wrapper = wrapped(jaxnorm.nnx, name)
    optimizer, before = nnx.Optimizer(wrapper, optax.sgd(0.01), wrt=nnx.Param), snapshot(wrapper)

    @nnx.jit
    def step(wrapper, optimizer):
        loss, grads = nnx.value_and_grad(lambda w: jnp.mean((w(X) - TARGET) ** 2))(wrapper)
        optimizer.update(wrapper, grads)
        return loss

    losses = [step(wrapper, optimizer) for _ in range(20)]
    assert losses[-1] < 0.9 * losses[0]
    moved = jax.tree.leaves(jax.tree.map(lambda a, b: np.any(a != b), snapshot(wrapper), before))
    assert moved == [True] * (4 if name == "SpectralNorm" else 3)


@pytest.mark.parametrize("model", ["warm-up", "attention"])
def test_spectral_norm_trains_parameters_that_start_at_zero(model):
    layer, optimizer = {
        "warm-up": (
            nn.Dense(16, kernel_init=nn.initializers.zeros),
            optax.adam(optax.linear_schedule(0, 1e-3, 10_000)),
        ),
        "attention": (nn.MultiHeadDotProductAttention(2), optax.sgd(0.01)),
    }[model]
    wrapper = jaxnorm.linen.SpectralNorm(layer)
    variables = jax.jit(lambda: wrapper.init(KEY, X, update_stats=False))()

    def loss(params, stats):
        y, stats = wrapper.apply(
            {"params": params, **stats}, X, update_stats=True, mutable="batch_stats"
        )
        return jnp.mean((y - X[::-1]) ** 2), stats

    def step(state, _):
        params, stats, moments = state
        (value, stats), grads = jax.value_and_grad(loss, has_aux=True)(params, stats)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), stats, moments), value

    params = variables.pop("params")
    (params, *_), losses = jax.lax.scan(
        step, (params, variables, optimizer.init(params)), length=20
    )
    assert np.all(losses < 5), losses
    assert all(np.abs(p).max() < 1e6 for p in jax.tree.leaves(params))


class Counting(nnx.Linear):
    def __init__(self):
        super().__init__(16, 3, rngs=nnx.Rngs(0))
        self.calls, self.sizes, self.fresh = 0, [], True

    def __call__(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.sow(nnx.Intermediate, "total", x.sum())
        if self.calls == 2:
            del self.fresh
        return super().__call__(x)


@pytest.mark.pairwise
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_layer_keeps_its_assignments(name):
    layer = Counting()
    wrapper = getattr(jaxnorm.nnx, name)(layer, rngs=nnx.Rngs(1))
    wrapper(X), wrapper(X)
    assert (layer.calls, layer.sizes, len(layer.total.get_value())) == (2, [4, 4], 2)
    assert not hasattr(layer, "fresh")
    assert_close(layer.kernel[...], Counting().kernel[...], 0)


@pytest.mark.pairwise
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_that_changes_nothing_is_refused(name):
    call = {"update_stats": False} if name == "SpectralNorm" else {}
    with pytest.raises(ValueError, match=f"{name} changes nothing.*scale"):
        wrapper = getattr(jaxnorm.linen, name)(nn.RMSNorm())
        jax.eval_shape(lambda: wrapper.init(KEY, X, **call))
    with pytest.raises(ValueError, match=f"{name} changes nothing.*scale"):
        getattr(jaxnorm.nnx, name)(nnx.RMSNorm(3, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0))


def test_spectral_norm_without_steps_uses_the_stored_vector():
    options, x = {"kernel_init": lambda *_: 5 * jnp.eye(2), "use_bias": False}, jnp.ones(2)
    layer = jaxnorm.linen.SpectralNorm(nn.Dense(2, **options), n_steps=0)
    variables = layer.init(KEY, x, update_stats=False)
    variables["params"] = {"layer_instance": {"kernel": 5 * jnp.eye(2)}}
    assert_close(layer.apply(variables, x, update_stats=False), x)
    inner = nnx.Linear(2, 2, **options, rngs=nnx.Rngs(0))
    assert_close(jaxnorm.nnx.SpectralNorm(inner, n_steps=0, rngs=nnx.Rngs(0))(x), x)


def test_the_filter_picks_no_bias_by_its_layers_name_unless_flax_trained_it_so():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(2, name="kernel_proj", bias_init=nn.initializers.constant(7))(x)

    ours, flaxs, x = jaxnorm.linen.WeightNorm(Block()), nn.WeightNorm(Block()), jnp.zeros(3)
    assert_close(ours.init_with_output(KEY, x)[0], np.full(2, 7))
    y, variables = flaxs.init_with_output(KEY, x)
    assert_close(ours.apply(variables, x), y)

    class NnxBlock(nnx.Module):
        def __init__(self):
            self.kernel = nnx.Linear(3, 2, bias_init=nn.initializers.constant(7), rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.kernel(x)

    ours, flaxs = (api.WeightNorm(NnxBlock(), rngs=nnx.Rngs(0)) for api in (jaxnorm.nnx, nnx))
    assert_close(ours(x), np.full(2, 7))
    nnx.update(ours, nnx.state(flaxs))
    assert_close(ours(x), flaxs(x))


def test_a_float16_kernel_of_zeros_has_a_finite_gradient():
    rngs, zeros = nnx.Rngs(0), nnx.initializers.zeros
    layer = nnx.Linear(16, 3, kernel_init=zeros, param_dtype=jnp.float16, rngs=rngs)
    grads = nnx.jit(nnx.grad(lambda w: w(X).sum()))(jaxnorm.nnx.WeightNorm(layer, rngs=rngs))
    expected = np.tile(np.float64(X).sum(0)[:, None], 3)
    assert_close(grads["layer_instance"]["kernel"][...], expected, dtype="float16")
