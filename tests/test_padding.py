"""Whatever stands in the padding of any operand changes no valid output, gradient or statistic."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from plain import STATS, inputs
from support import assert_close, draw

import jaxnorm
import jaxnorm.linen
import jaxnorm.nnx

pytestmark = pytest.mark.pairwise(most=9)

GARBAGE = [np.nan, np.inf, -np.inf, 3e38, 1e19, -1e9]
MASK = np.asarray(draw(3, (8, 3, 1)) > -0.5)


def batch(**options):
    def layer(x, skip, _, *p, **k):
        return jaxnorm.batch_norm(x, *p, STATS, skip=skip, **options, **k)

    return layer


def modulated(kind, **options):
    def layer(x, skip, extra, scale, bias, mask, activation):
        module = kind(activation=activation, **options)
        call = dict(mask=mask, skip=skip, modulation=(extra, extra))
        return module.apply({"params": {"scale": scale, "bias": bias}}, x, **call), None

    return layer


def running(x, skip, extra, scale, bias, mask, activation):
    layer = jaxnorm.nnx.RunningNorm(8, rngs=nnx.Rngs(0))
    return layer(x, mask=mask) * scale, jax.tree.leaves(nnx.state(layer))


LAYERS = {
    "batch": batch(training=True),
    "evaluated": batch(training=False),
    "ghosts": batch(training=True, virtual_batch_size=4),
    "renorm": lambda x, skip, _, *p, **k: jaxnorm.batch_renorm(
        x, *p, STATS, skip=skip, training=True, rmax=2, dmax=1, **k
    ),
    "layer": modulated(jaxnorm.linen.LayerNorm),
    "cast": modulated(jaxnorm.linen.LayerNorm, cast_before_scale=True),
    "group": modulated(jaxnorm.linen.GroupNorm, num_groups=2),
    "residual": lambda x, skip, extra, *p, **k: (
        jaxnorm.add_layer_norm(x, extra, *p, skip=skip, **k)[0],
        None,
    ),
    "running": running,
}


def check(name, activation, skip_dtype):
    @jax.jit
    def run(*args):
        def loss(*args):
            y, state = LAYERS[name](*args, mask=MASK, activation=activation)
            return jnp.sum(jnp.sin(jnp.where(MASK, y, 0))), (y, state)

        grads, (y, state) = jax.grad(loss, range(5), has_aux=True)(*args)
        return jnp.where(MASK, y, 0), state, grads, jnp.isfinite(y).all()

    x, scale, bias = inputs()
    large = [x, draw(4, x.shape, skip_dtype), draw(5, x.shape)]
    expected, rng = run(*large, scale, bias), random.Random(name)
    for _ in range(12):
        values = [rng.choice(GARBAGE) for _ in large]
        values[1] *= 1e100 if skip_dtype == "float64" and rng.random() < 0.5 else 1
        spoiled = [np.where(MASK, a, a.dtype.type(v)) for a, v in zip(large, values, strict=True)]
        assert_close(run(*spoiled, scale, bias), expected, 2e-5)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("backend", ["auto", "cpu", "autodiff"])
def test_garbage_in_every_operand(name, backend):
    activation = random.Random(f"{name} {backend}").choice(["relu", "silu"])
    with jaxnorm.use_backend(backend, fallback=True):
        check(name, activation, "float32")


@pytest.mark.parametrize("name", ["batch", "evaluated", "cast"])
def test_garbage_in_a_wider_skip(name, x64):
    check(name, "relu", "float64")
