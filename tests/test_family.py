"""L2 norm, the norms of weights and running moments."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import assert_close, draw, with_grads

import jaxnorm
import jaxnorm.linen
import jaxnorm.nnx

X = draw(0, (4, 16))
DIVISORS = {
    "inside": lambda n: jnp.sqrt(n * n + 4),
    "max": lambda n: jnp.maximum(n, 4),
    "outside": lambda n: n + 4,
}


@pytest.mark.parametrize("rule", DIVISORS)
def test_l2_rules(rule, backend):
    def ours(x, epsilon=4.0):
        return jaxnorm.l2_normalize(x, epsilon=epsilon, epsilon_rule=rule)

    def plain(x):
        return x / DIVISORS[rule](jnp.linalg.norm(x, axis=-1, keepdims=True))

    x, dy = X * jnp.array([[0.1], [0.5], [2], [9]]), draw(1, X.shape)
    assert_close(with_grads(ours, dy, x), with_grads(plain, dy, x))
    hessian = jax.jit(jax.hessian(lambda x: ours(x, 1e-12).sum()))
    assert np.isfinite(hessian(jnp.zeros(8))).all()
    assert_close(jax.jit(ours)(jnp.full(16, 3e4, "float16")), jnp.full(16, 0.25, "float16"))


@pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm"])
def test_linen_wrappers_match_flax(name):
    call = {"update_stats": False} if name == "SpectralNorm" else {}
    ours, flax = (getattr(library, name)(nn.Dense(3)) for library in (jaxnorm.linen, nn))
    variables = jax.jit(lambda: flax.init(jax.random.key(0), X, **call))()
    assert_close(jax.jit(lambda: ours.init(jax.random.key(0), X, **call))(), variables)

    def run(layer):
        return with_grads(
            lambda p: layer.apply(variables | {"params": p}, X, **call),
            X[:, :3],
            variables["params"],
        )

    assert_close(run(ours), run(flax))


@pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm", "WeightStandardization"])
def test_nnx_wrappers_change_nothing_in_evaluation(name):
    layer = getattr(jaxnorm.nnx, name)(nnx.Linear(16, 3, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(1))
    layer.eval()
    before = jax.tree.map(np.array, nnx.state(layer))
    layer(X)
    assert_close(nnx.state(layer), before, tolerance=0)
    grads = nnx.jit(nnx.grad(lambda layer: jnp.sin(layer(X)).sum()))(layer)
    assert all(np.any(grad != 0) for grad in jax.tree.leaves(grads))


def test_moments_after_1e10_values():
    batch, steps = draw(2, (1000,), mean=100.0), 100_000
    start = jaxnorm.update_moments(jaxnorm.init_moments(0.0), batch)._replace(
        count=jnp.float32(9.9e9)
    )
    end = jax.lax.fori_loop(0, steps, lambda _, m: jaxnorm.update_moments(m, batch + 2), start)
    assert int(end.count) + int(end.count_remainder) == int(start.count) + 1000 * steps
    values = np.asarray(batch, np.float64)
    assert abs(end.mean - (values.mean() + 0.02)) < 1e-4
    assert abs(end.var - (values.var() + 4 * 0.99 * 0.01)) < 1e-4


def test_masked_shards_pool_as_one_batch():
    valid = np.arange(16) < np.array([[16], [0], [3], [9]])
    batch = {"x": jnp.where(valid, X, np.nan), "n": jnp.ones(X.shape, int)}
    start = jaxnorm.init_moments({"x": 0.0, "n": 0})
    update = jax.vmap(
        lambda b, m: jaxnorm.update_moments(start, b, mask=m, axis_name="i"), axis_name="i"
    )
    got, values = jax.jit(update)(batch, valid), np.asarray(X, np.float64)[valid]
    assert_close(
        (got.mean["x"][1], got.var["x"][1], got.count[1]), (values.mean(), values.var(), 28.0)
    )
    assert_close(jaxnorm.update_moments(start, batch), start, tolerance=0)


def everything(w):
    u = jaxnorm.spectral_norm(w, jnp.ones(16), steps=2)[0]
    y = jaxnorm.standardize(w, jaxnorm.update_moments(jaxnorm.init_moments(jnp.ones(16)), w))
    return (
        jaxnorm.l2_normalize(w, epsilon_rule="max")
        + jaxnorm.weight_norm(w)
        + jaxnorm.standardize_weights(w, fan_in=True)
        + u
        + y
    )


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto])
def test_meshes_under_strict_promotion(kind):
    grad = jax.jit(jax.grad(lambda w: jnp.sin(jax.checkpoint(everything)(w)).sum()))
    expected = grad(X)
    with (
        jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        assert_close(grad(jax.device_put(X, jax.P("d"))), expected)


def test_against_pytorch():
    torch = pytest.importorskip("torch")
    dy = draw(1, X.shape)

    def check(ours, y, leaf):
        (grad,) = torch.autograd.grad(y, leaf, torch.tensor(np.array(dy)))
        assert_close(with_grads(ours, dy, X), (y.detach().numpy(), grad.numpy()))

    def linear():
        layer = torch.nn.Linear(16, 4)
        layer.weight.data = torch.tensor(np.array(X))
        return layer

    torch.manual_seed(0)
    x, wrap = linear().weight, torch.nn.utils.parametrizations
    check(
        lambda x: jaxnorm.l2_normalize(x, epsilon_rule="max"), torch.nn.functional.normalize(x), x
    )
    layer = wrap.weight_norm(linear())
    scale = layer.parametrizations.weight.original0.detach().numpy()[:, 0]
    check(
        lambda w: jaxnorm.weight_norm(w, scale, axis=0),
        layer.weight,
        layer.parametrizations.weight.original1,
    )
    layer = wrap.spectral_norm(linear()).eval()
    u = layer.parametrizations.weight[0]._u.numpy()
    check(
        lambda w: jaxnorm.spectral_norm(w, u, axis=0, steps=0)[0],
        layer.weight,
        layer.parametrizations.weight.original,
    )


def test_export_of_a_mapped_call():
    function, stack = jax.jit(jax.vmap(everything)), draw(3, (2, 4, 16))
    assert_close(jax.export.export(function)(stack).call(stack), jax.lax.map(everything, stack))
