"""Models that are not Flax's: in plain JAX with inline norms, in Haiku and in Equinox.

Each takes a version and an input, as `models.py` describes, and returns a `Model` or `None`.
"""

from typing import Any

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
from jax import Array
from networks import KEY, Model

import jaxnorm
import jaxnorm.equinox


def inline_decoder(version: str, x: Array) -> Model | None:
    """Gated blocks, with an RMS norm before and after each, as most programs write it."""
    width = x.shape[-1]

    def norm(x: Array, scale: Array, skip: Array | None = None) -> Array:
        if version == "by hand":
            return jaxnorm.rms_norm(x, scale, scale_offset=1, skip=skip)
        if version == "own":
            x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * (1 + scale)
        return x if skip is None else x + skip

    def apply(params: Any, state: Any, x: Array) -> Any:
        x = x @ params["in"]
        for (gate, up, down), (before, after) in params["blocks"]:
            h = norm(x, before)
            x = norm((jax.nn.silu(h @ gate) * (h @ up)) @ down, after, skip=x)
        return x, state

    first, *matrices = jax.random.normal(KEY, (10, width, width)) / width**0.5
    blocks = [(matrices[i : i + 3], [jnp.zeros(width)] * 2) for i in (0, 3, 6)]
    return None if version == "import" else Model({"in": first, "blocks": blocks}, {}, apply)


def haiku_mixer(version: str, x: Array) -> Model | None:
    """Pointwise layers on images, with batch norm inside each block and layer norm around it."""

    def forward(x: Array) -> Array:
        width = x.shape[-1]
        for i in range(3):
            h = hk.Linear(2 * width, with_bias=False)(x)
            if version == "by hand":
                h = HaikuByHand(name=f"inner{i}")(h)
                x = HaikuByHand(name=f"outer{i}")(hk.Linear(width)(h), x)
            elif version == "own":
                h = jax.nn.relu(hk.BatchNorm(True, True, 0.9)(h, is_training=True))
                x = hk.LayerNorm(-1, True, True)(x + hk.Linear(width)(h))
            else:
                x += hk.Linear(width)(jax.nn.relu(h))
        return x

    model = hk.without_apply_rng(hk.transform_with_state(forward))
    return None if version == "import" else Model(*jax.jit(model.init)(KEY, x), model.apply)


class HaikuByHand(hk.Module):
    """Layer norm of a sum, or without a residual, batch norm and a ReLU."""

    def __call__(self, x: Array, residual: Array | None = None) -> Array:
        parameters = [hk.get_parameter(name, x.shape[-1:], init=jnp.ones) for name in "sb"]
        if residual is not None:
            return jaxnorm.add_layer_norm(x, residual, *parameters)[0]
        stats = hk.get_state("stats", [], init=lambda *_: jaxnorm.init_stats(x.shape[-1]))
        y, stats = jaxnorm.batch_norm(x, *parameters, stats, training=True, activation="relu")
        hk.set_state("stats", stats)
        return y


class NoNorm(eqx.Module):
    def __call__(self, x: Array, *state: Any) -> Any:
        return (x, *state) if state else x


def norm(version: str, kind: str, *args: Any, **options: Any) -> eqx.Module:
    library = jaxnorm.equinox if version == "import" else eqx.nn
    return NoNorm() if version == "none" else getattr(library, kind)(*args, **options)


class Cnn(eqx.Module):
    convs: list[eqx.Module]
    norms: list[eqx.Module]

    def __init__(self, version: str, width: int, mode: str) -> None:
        self.convs = [
            eqx.nn.Conv2d(width, width, 3, padding=1, use_bias=False, key=KEY) for _ in range(3)
        ]
        self.norms = [norm(version, "BatchNorm", width, "batch", mode=mode) for _ in range(2)]
        self.norms.append(norm(version, "GroupNorm", 8, width))

    def __call__(self, x: Array, state: eqx.nn.State) -> tuple[Array, eqx.nn.State]:
        for conv, layer in zip(self.convs, self.norms, strict=True):
            x, state = layer(conv(x), state)
            x = jax.nn.relu(x)
        return x, state


def equinox_cnn(version: str, x: Array, mode: str = "batch") -> Model | None:
    model, state = eqx.nn.make_with_state(Cnn)(version, x.shape[1], mode)
    params, rest = eqx.partition(model, eqx.is_array)

    def apply(params: Any, state: eqx.nn.State, x: Array) -> Any:
        mapped = jax.vmap(eqx.combine(params, rest), (0, None), (0, None), axis_name="batch")
        return mapped(x, state)

    return None if version == "by hand" else Model(params, state, apply)


# Each with the shape of its input.
NETWORKS = {
    "Inline decoder": (inline_decoder, (16, 128, 128)),
    "Haiku mixer": (haiku_mixer, (16, 16, 16, 64)),
    "Equinox CNN": (equinox_cnn, (16, 32, 32, 32)),
}
