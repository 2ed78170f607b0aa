"""Every layer twice, for tests that compare them under a transform: ours, and plain jax.numpy.

Each is `f(x, scale, bias)` on `x` of shape (batch, length, CHANNELS).
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import draw

import jaxnorm

CHANNELS = 8
STATS = jaxnorm.RunningStats(
    np.linspace(-1, 1, CHANNELS, dtype="float32"),
    np.linspace(0.1, 4, CHANNELS, dtype="float32"),
    np.int32(0),
)
LIMITS = dict(rmax=1.5, dmax=0.5)
WINDOW = dict(size=(1, 2), k=1.0, alpha=0.3, beta=0.6)


def inputs(seed=0, shape=(8, 3, CHANNELS), dtype="float32"):
    return draw(seed, shape, dtype), *(draw(seed + i, shape[-1:], dtype) for i in (1, 2))


def standardize(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / jnp.sqrt(x.var(axes, keepdims=True) + epsilon)


def renorm_correction(x):
    deviation = jnp.sqrt(STATS.var.astype(x.dtype) + 1e-5)
    r = jnp.clip(jnp.sqrt(x.var((0, 1)) + 1e-5) / deviation, 1 / 1.5, 1.5)
    return r, jnp.clip((x.mean((0, 1)) - STATS.mean) / deviation, -0.5, 0.5)


def _renorm(x, scale, bias):
    r, d = lax.stop_gradient(renorm_correction(x))
    return (standardize(x, (0, 1), 1e-5) * r + d) * scale + bias


def _group(x, scale, bias):
    h = standardize(x.reshape(*x.shape[:2], 4, 2), (1, 3), 1e-6).reshape(x.shape)
    return jax.nn.silu(h * scale + bias)


def _lrn(x, scale, bias):
    distance = np.arange(CHANNELS)[:, None] - np.arange(CHANNELS)
    return x * (1 + 0.3 * (x * x) @ ((distance >= -1) & (distance <= 2))) ** -0.6


def _add_layer(x, scale, bias):
    total = x + jnp.sin(x)
    return (standardize(total, -1, 1e-6) * scale + bias) * total


PLAIN = {
    "batch": lambda x, scale, bias: jax.nn.relu(standardize(x, (0, 1), 1e-5) * scale + bias),
    "renorm": _renorm,
    "layer": lambda x, scale, bias: standardize(x, -1, 1e-6) * scale + bias,
    "rms": lambda x, scale, bias: x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale,
    "add_layer": _add_layer,
    "group": _group,
    "instance": lambda x, scale, bias: standardize(x, 1, 1e-6) * scale + bias,
    "lrn": _lrn,
}

OURS = {
    "batch": lambda *a, **k: jaxnorm.batch_norm(*a, STATS, training=True, activation="relu", **k)[
        0
    ],
    "renorm": lambda *a, **k: jaxnorm.batch_renorm(*a, STATS, training=True, **LIMITS, **k)[0],
    "layer": jaxnorm.layer_norm,
    "rms": lambda x, scale, bias, **k: jaxnorm.rms_norm(x, scale, **k),
    "add_layer": lambda x, *a, **k: jnp.multiply(*jaxnorm.add_layer_norm(x, jnp.sin(x), *a, **k)),
    "group": partial(jaxnorm.group_norm, num_groups=4, activation="silu"),
    "instance": jaxnorm.instance_norm,
    "lrn": lambda x, scale, bias: jaxnorm.local_response_norm(x, **WINDOW),
}


def _evaluated(x, scale, bias):
    return (x - STATS.mean) / jnp.sqrt(STATS.var.astype(x.dtype) + 1e-5) * scale + bias


# Ours and its twin, with the running statistics.
EVALUATED = {
    "batch-evaluated": (lambda *a: jaxnorm.batch_norm(*a, STATS, training=False)[0], _evaluated),
    "renorm-evaluated": (
        lambda *a: jaxnorm.batch_renorm(*a, STATS, training=False, **LIMITS)[0],
        _evaluated,
    ),
}


def _unit(x, axes):
    return x / jnp.sqrt((x * x).sum(axes, keepdims=True) + 1e-12)


def _spectral(x, scale, bias):
    matrix = x.reshape(-1, CHANNELS)
    v = lax.stop_gradient(_unit(matrix @ scale, 0))
    return x / (v @ matrix @ lax.stop_gradient(_unit(v @ matrix, 0)))


def _running(x, scale, bias):
    moments = jaxnorm.update_moments(jaxnorm.init_moments(scale), x)
    return jaxnorm.standardize(x, moments)


def _plain_running(x, scale, bias):
    mean, var = lax.stop_gradient((x.mean((0, 1)), x.var((0, 1))))
    return (x - mean) / jnp.sqrt(var + 1e-8)


# Ours and its twin, for the rest of the family. `x` stands in for a kernel.
FAMILY = {
    "l2": (
        lambda x, *_: jaxnorm.l2_normalize(x, epsilon=0.5, epsilon_rule="outside"),
        lambda x, *_: x / (jnp.linalg.norm(x, axis=-1, keepdims=True) + 0.5),
    ),
    "weight": (
        lambda x, scale, _: jaxnorm.weight_norm(x, scale),
        lambda x, scale, _: _unit(x, (0, 1)) * scale,
    ),
    "standardized": (
        lambda x, scale, _: jaxnorm.standardize_weights(x, scale, epsilon_rule="max"),
        lambda x, scale, _: standardize(x, (0, 1), 0) * scale,
    ),
    "spectral": (lambda x, scale, _: jaxnorm.spectral_norm(x, scale)[0], _spectral),
    "running": (_running, _plain_running),
}


def loss(layer):
    """Not linear in the output, so that every order of derivative matters."""
    return lambda *args: jnp.sum(jnp.sin(layer(*args)))


def value_and_grads(layer):
    return jax.value_and_grad(loss(layer), (0, 1, 2))
