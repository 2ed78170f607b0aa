"""Transforms stacked at random over every layer, against plain jax.numpy.

Each transform takes a function `f(x, scale, bias) -> y` to another of the same kind.
"""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from plain import EVALUATED, FAMILY, OURS, PLAIN, inputs, loss
from support import assert_close

import jaxnorm


def jvp(f):
    return lambda *args: sum(jax.jvp(f, args, jax.tree.map(jnp.cos, args)))


def grad(f):
    return lambda *args: sum(jax.grad(loss(f), (0, 1, 2))(*args)) / 4


def vmap_inputs(f):
    return lambda x, *p: jax.vmap(f, (1, None, None))(jnp.stack([x, x * x], 1), *p).sum(0)


def vmap_scale(f):
    return lambda x, s, b: jax.vmap(f, (None, 0, None))(x, jnp.stack([s, b]), b).sum(0)


def scan(f):
    return lambda x, *p: lax.scan(lambda x, _: (x + f(x, *p) / 4, None), x, length=2)[0]


def shard_map(f):
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("i",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=(P("i"), P(), P()), out_specs=P("i"))


TRANSFORMS = [jvp, grad, vmap_inputs, vmap_scale, scan, jax.checkpoint, shard_map]
LAYERS = {name: (OURS[name], PLAIN[name]) for name in OURS} | EVALUATED | FAMILY


def draw_stack(rng):
    """Two or three transforms, innermost first: some derivative, and at most one shard_map."""
    while True:
        stack = rng.choices(TRANSFORMS, k=rng.choice([2, 3, 3]))
        if {jvp, grad} & set(stack) and stack.count(shard_map) < 2:
            return stack


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param(name, seed, marks=[] if seed == i % 2 else pytest.mark.exhaustive)
        for i, name in enumerate(LAYERS)
        for seed in range(4)
    ],
)
def test_a_random_stack(name, seed, x64):
    stack = draw_stack(random.Random(f"{name} {seed}"))
    functions = LAYERS[name]
    for transform in stack:
        functions = [transform(function) for function in functions]
    with jaxnorm.use_backend(["cpu", "xla"][seed % 2], fallback=True):
        ours, plain = jax.jit(lambda *args: [f(*args) for f in functions])(*inputs(dtype="float64"))
    assert_close(ours, plain, 1e-9)
