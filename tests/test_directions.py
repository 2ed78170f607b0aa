"""What is defined by direction alone gives the same result at any size of its input."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, draw, with_grads

import jaxnorm

SIZES = [1e-25, 1e-13, 2e-7, 1e13, 1e25]
U = draw(9, (6,))
BY_DIRECTION = {
    "spectral": lambda x: jaxnorm.spectral_norm(x, U, steps=3)[0],
    "spectral-evaluated": lambda x: jaxnorm.spectral_norm(x, U, steps=0)[0],
    "l2": partial(jaxnorm.l2_normalize, epsilon=0),
    "weight": partial(jaxnorm.weight_norm, epsilon=0),
    "standardized": partial(jaxnorm.standardize_weights, epsilon=0, epsilon_rule="max"),
}


@pytest.mark.parametrize("name", BY_DIRECTION)
def test_the_size_does_not_matter(name):
    x, dy = draw(len(name), (5, 6)), draw(1, (5, 6))
    run = jax.jit(partial(with_grads, BY_DIRECTION[name], dy))
    expected = run(x)
    for size in SIZES:
        y, dx = run(x * size)
        assert_close((y, dx * size), expected)


def test_the_largest_singular_value_becomes_one():
    run = jax.jit(partial(jaxnorm.spectral_norm, steps=20))
    for size in SIZES:
        kernel, u = run(jnp.diag(jnp.array([2.0, 1.0])) * size, jnp.ones(2) / size)
        assert_close((kernel, u), (np.diag([1.0, 0.5]), np.array([1.0, 0.0])), floor=1.0)


@pytest.mark.parametrize(
    ("rule", "epsilon", "divisors"),
    [("max", 1e-20, [1, 5, 1]), ("outside", 1e-20, [1, 6, 1.5]), ("inside", 1e-40, [1, 26, 1.25])],
)
def test_a_tiny_epsilon(rule, epsilon, divisors):
    x = np.array([[0, 0], [3, 4], [0.3, 0.4]])
    divisors = np.array(divisors, float)[:, None] ** (0.5 if rule == "inside" else 1)
    layer = partial(jaxnorm.l2_normalize, epsilon=epsilon, epsilon_rule=rule)
    y, dx = with_grads(layer, jnp.ones((3, 2)), jnp.asarray(x * 1e-20, "float32"))
    assert_close((y, dx[0]), (x / divisors, np.full(2, 1e20)))
