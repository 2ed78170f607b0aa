"""Random programs of several norms, whose steps are interleaved and read one another's values."""

import random

import jax
import jax.numpy as jnp
import pytest
from fuse_support import assert_same
from jax import lax
from spellings import mean
from support import draw

ARGS = draw(0, (4, 8)), draw(1, (4, 8)), draw(2, 8)


def norm(rng, large, small):
    """Pauses between its steps, and leaves its values for the others to use."""
    first, second = rng.choice(large), rng.choice(large)
    is_sum, axis = rng.random() < 0.5, rng.choice([0, 1, 1])

    def x():  # written anew for each use
        return first + second if is_sum else first

    def deviations():
        return x() if m is None else x() - m

    m = rng.choice([None, mean(x(), axis)])
    yield
    d = deviations()
    large += rng.choice([[], [d], [deviations()], [x()]])
    var = rng.choice([jax.jit(mean, static_argnums=1), mean])(d**2, axis)
    small += rng.choice([[], [var], [jnp.tanh(var)], [var * 0.5]] + [[m]] * (m is not None))
    yield
    inverse = lax.rsqrt(var + 0.5)
    yield
    y = rng.choice([lambda: d, deviations])() * inverse
    neighbours = [
        lambda y: y * rng.choice(small),
        lambda y: y * (1 + rng.choice(small)),
        lambda y: y + rng.choice(small),
        lambda y: y + rng.choice(large),
        lambda y: jax.jit(lambda y, a: (y * a, a + 1))(y, rng.choice(small))[0],
        jax.nn.silu,
    ]
    for neighbour in rng.sample(neighbours, rng.randint(0, 3)):
        yield
        y = neighbour(y)
    large.append(y)


def program(seed):
    def function(x, z, w):
        rng, large, small = random.Random(seed), [x, z], [w[None], w[None] + 0.5]
        waiting = [norm(rng, large, small) for _ in range(rng.randint(2, 4))]
        while waiting:
            steps = rng.choice(waiting[: rng.randint(1, 3)])
            if next(steps, "done") == "done":
                waiting.remove(steps)
        return [a for a in [*large[2:-1], *small[2:]] if rng.random() < 0.6], large[-1]

    return function


@pytest.mark.pairwise(most=1)
@pytest.mark.parametrize("seed", range(12))
def test_it_is_the_same_function(seed, patches):
    assert_same(program(seed), *ARGS, tolerance=1e-4)
    assert patches
