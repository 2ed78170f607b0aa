"""L2 norm, and the three norms of weights."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import assert_close, draw, with_grads

import jaxnorm

X, DY, SCALE = draw(0, (4, 16)), draw(1, (4, 16)), draw(2, (4,))
DIVISORS = {
    "inside": lambda n, epsilon: jnp.sqrt(n * n + epsilon),
    "max": jnp.maximum,
    "outside": jnp.add,
}
every_rule = pytest.mark.parametrize("rule", DIVISORS)


@every_rule
@pytest.mark.pairwise(most=3)
def test_l2_matches_its_formula(rule, backend):
    """Two rows are shorter than epsilon, and two longer."""
    x = X * jnp.array([[0.1], [0.5], [2], [9]])

    def plain(x):
        return x / DIVISORS[rule](jnp.linalg.norm(x, axis=-1, keepdims=True), 4)

    ours = partial(jaxnorm.l2_normalize, epsilon=4.0, epsilon_rule=rule)
    assert_close(with_grads(ours, DY, x), with_grads(plain, DY, x))


@every_rule
@pytest.mark.pairwise(most=1)
def test_l2_to_second_order(rule, x64):
    layer = jax.jit(partial(jaxnorm.l2_normalize, axis=0, epsilon=2.0, epsilon_rule=rule))
    check_grads(layer, (X.astype("float64"),), 2, ["fwd", "rev"], eps=1e-6)


@every_rule
@pytest.mark.pairwise(most=3)
def test_l2_at_zero(rule, backend):
    """There it is x over a constant, as far as it is smooth."""

    def total(x):
        return jaxnorm.l2_normalize(x, epsilon_rule=rule).sum()

    value, grad, hessian = jax.jit(lambda x: (total(x), jax.grad(total)(x), jax.hessian(total)(x)))(
        jnp.zeros(8)
    )
    assert_close((value, grad), (0.0, np.full(8, 1e6 if rule == "inside" else 1e12)))
    assert np.isfinite(hessian).all()


@every_rule
@pytest.mark.pairwise(most=1)
def test_l2_at_zero_in_float16(rule):
    """Epsilon's slope would overflow. The other row keeps its own, though it is steep."""
    x = jnp.array([[0, 0], [2**-10, 0]], "float16")
    dy = jnp.array([[6e4, -2], [0, 3]], "float16")
    layer = partial(jaxnorm.l2_normalize, epsilon_rule=rule)
    expected = np.array([[0.0, 0], [1, 0]]), np.array([[6e4, -2], [0, 3072]])
    assert_close(with_grads(layer, dy, x), expected, dtype="float16", floor=10)


def test_a_constant_kernel_in_float16():
    layer, dy = partial(jaxnorm.standardize_weights, epsilon_rule="max"), DY.astype("float16")
    expected = np.zeros(X.shape), np.float64(dy) - np.float64(dy).mean(0)
    assert_close(with_grads(layer, dy, jnp.ones_like(dy)), expected, dtype="float16")


@every_rule
@pytest.mark.pairwise(most=3)
def test_l2_where_squares_overflow(rule, backend):
    layer = partial(jaxnorm.l2_normalize, epsilon_rule=rule)
    x, dy = (X * 1e4).astype("float16"), (DY * 1e4).astype("float16")
    wide, g = np.asarray(x, np.float64), np.asarray(dy, np.float64)
    length = np.linalg.norm(wide, axis=-1, keepdims=True)
    y = wide / length
    dx = (g - y * (g * y).sum(-1, keepdims=True)) / length
    assert_close(with_grads(layer, dy, x), (y, dx), dtype="float16")
    assert np.isnan(jax.jit(layer)(X * 1e30)).all()


@every_rule
@pytest.mark.parametrize("fan_in", [False, True])
@pytest.mark.pairwise(most=3)
def test_standardization_matches_its_formula(rule, fan_in):
    kernel, dy, scale = draw(0, (3, 3, 8, 64), mean=0.5), draw(1, (3, 3, 8, 64)), draw(2, (64,))
    epsilon = 8.5 if fan_in else 1.0  # about the divisor, so that "max" goes both ways

    def plain(kernel, scale):
        spread = kernel.std((0, 1, 2)) * (72**0.5 if fan_in else 1)
        return (kernel - kernel.mean((0, 1, 2))) / DIVISORS[rule](spread, epsilon) * scale

    ours = partial(jaxnorm.standardize_weights, epsilon=epsilon, epsilon_rule=rule, fan_in=fan_in)
    assert_close(with_grads(ours, dy, kernel, scale), with_grads(plain, dy, kernel, scale))


@every_rule
def test_a_constant_kernel_has_a_finite_gradient(rule):
    layer = partial(jaxnorm.standardize_weights, epsilon_rule=rule)
    divisor = 1e-5**0.5 if rule == "inside" else 1e-5
    expected = (jnp.zeros_like(X), (DY - DY.mean(0)) / divisor)
    assert_close(with_grads(layer, DY, jnp.ones_like(X)), expected)


def test_power_iteration_finds_the_largest_singular_value():
    kernel = draw(3, (3, 5, 6))
    largest = np.linalg.norm(np.asarray(kernel, np.float64).reshape(15, 6), 2)
    normalized, u = jaxnorm.spectral_norm(kernel, jnp.ones(6), steps=200)
    assert_close(normalized, np.asarray(kernel, np.float64) / largest)
    assert_close(jaxnorm.spectral_norm(kernel, u, steps=0), (normalized, u))
    assert not jax.grad(lambda u: jaxnorm.spectral_norm(kernel, u)[0].sum())(u).any()


@pytest.mark.parametrize("value", [0.0, np.nan])
def test_u_outlasts_a_degenerate_kernel(value):
    normalized, u = jaxnorm.spectral_norm(jnp.full((16, 4), value), SCALE)
    np.testing.assert_array_equal(normalized, np.full((16, 4), value))
    np.testing.assert_array_equal(u, SCALE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxnorm.l2_normalize(X, epsilon_rule="clip"), "epsilon_rule is 'clip'"),
        (lambda: jaxnorm.l2_normalize(X, axis=2), "axis"),
        (lambda: jaxnorm.l2_normalize(X, epsilon=-1.0), "epsilon"),
        (lambda: jaxnorm.l2_normalize(jnp.arange(4)), "x has dtype int32"),
        (lambda: jaxnorm.weight_norm(X, SCALE), r"scale has shape \(4,\)"),
        (lambda: jaxnorm.standardize_weights(SCALE), "names every axis"),
        (lambda: jaxnorm.spectral_norm(X, SCALE), r"u has shape \(4,\)"),
        (lambda: jaxnorm.spectral_norm(X.T, SCALE, steps=-1), "steps"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


class TestAgainstPyTorch:
    @pytest.fixture
    def torch(self):
        torch = pytest.importorskip("torch")
        torch.manual_seed(0)
        return torch

    @pytest.fixture
    def linear(self, torch):
        layer = torch.nn.Linear(16, 4)
        layer.weight.data = torch.tensor(np.array(X))
        return layer

    def check(self, torch, ours, y, *leaves):
        grads = torch.autograd.grad(y, leaves, torch.tensor(np.array(DY)))
        args = (leaf.detach().numpy().squeeze() for leaf in leaves)
        expected = [tensor.detach().numpy().squeeze() for tensor in (y, *grads)]
        assert_close(with_grads(ours, DY, *args), expected)

    def test_normalize(self, torch, linear):
        y = torch.nn.functional.normalize(linear.weight)
        self.check(torch, partial(jaxnorm.l2_normalize, epsilon_rule="max"), y, linear.weight)

    def test_weight_norm(self, torch, linear):
        stored = torch.nn.utils.parametrizations.weight_norm(linear).parametrizations.weight
        stored.original0.data = torch.tensor(np.array(SCALE)[:, None])
        ours = partial(jaxnorm.weight_norm, axis=0)
        self.check(torch, ours, linear.weight, stored.original1, stored.original0)

    @pytest.mark.parametrize("steps", [0, 1, 3])
    def test_spectral_norm(self, torch, linear, steps):
        wrap = torch.nn.utils.parametrizations.spectral_norm
        stored = (
            wrap(linear, n_power_iterations=steps or 1).train(steps > 0).parametrizations.weight
        )
        # PyTorch keeps both vectors, and iterates u first. Ours starts from the u that makes its v.
        stored[0]._v.copy_(torch.nn.functional.normalize(torch.tensor(np.array(SCALE @ X)), dim=0))
        stored[0]._u.copy_(torch.nn.functional.normalize(torch.tensor(np.array(SCALE)), dim=0))
        y = linear.weight
        u = jaxnorm.spectral_norm(X, SCALE, axis=0, steps=steps)[1]
        if steps:
            assert_close(u, stored[0]._u.numpy())
        self.check(
            torch, lambda w: jaxnorm.spectral_norm(w, u, axis=0, steps=0)[0], y, stored.original
        )
