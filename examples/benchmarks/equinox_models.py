"""Training steps of two Equinox models: with Equinox's norms, with jaxnorm's, and with none."""

import time
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxnorm.equinox

KEY = jax.random.key(0)


class NoNorm(eqx.Module):
    def __call__(self, x: Array, *state: Any) -> Any:
        return (x, *state) if state else x


def norm(library: Any, kind: str, *args: Any, **options: Any) -> eqx.Module:
    return NoNorm() if library is None else getattr(library, kind)(*args, **options)


class Cnn(eqx.Module):
    convs: list[eqx.Module]
    norms: list[eqx.Module]

    def __init__(self, library: Any, width: int = 32) -> None:
        self.convs = [
            eqx.nn.Conv2d(width, width, 3, padding=1, use_bias=False, key=KEY) for _ in range(3)
        ]
        self.norms = [norm(library, "BatchNorm", width, "batch", mode="batch") for _ in range(2)]
        self.norms.append(norm(library, "GroupNorm", 8, width))

    def __call__(self, x: Array, state: eqx.nn.State) -> tuple[Array, eqx.nn.State]:
        for conv, layer in zip(self.convs, self.norms, strict=True):
            x, state = layer(conv(x), state)
            x = jax.nn.relu(x)
        return x, state


class Transformer(eqx.Module):
    blocks: list[tuple[eqx.Module, ...]]

    def __init__(self, library: Any, width: int = 128) -> None:
        def block() -> tuple[eqx.Module, ...]:
            attention = eqx.nn.MultiheadAttention(4, width, key=KEY)
            mlp = eqx.nn.MLP(width, width, 2 * width, 1, key=KEY)
            return (
                norm(library, "LayerNorm", width),
                attention,
                norm(library, "RMSNorm", width),
                mlp,
            )

        self.blocks = [block(), block()]

    def __call__(self, x: Array, state: eqx.nn.State) -> tuple[Array, eqx.nn.State]:
        for first, attention, second, mlp in self.blocks:
            h = jax.vmap(first)(x)
            x += attention(h, h, h)
            x += jax.vmap(mlp)(jax.vmap(second)(x))
        return x, state


# Each with the shape of its input.
NETWORKS = {
    "Equinox CNN": (Cnn, (16, 32, 32, 32)),
    "Equinox transformer": (Transformer, (16, 64, 128)),
}
LIBRARIES = {"none": None, "own": eqx.nn, "import": jaxnorm.equinox}


def training_step(network: Any, library: Any, x: Array) -> tuple[Callable[[], object], float]:
    """A call that runs one step, and the seconds that tracing and compiling it took."""
    model, state = eqx.nn.make_with_state(network)(library)
    optimizer, (params, rest) = optax.adam(1e-3), eqx.partition(model, eqx.is_array)
    moments = optimizer.init(params)

    def loss(params: Any, state: eqx.nn.State, x: Array) -> tuple[Array, eqx.nn.State]:
        mapped = jax.vmap(eqx.combine(params, rest), (0, None), (0, None), axis_name="batch")
        y, state = mapped(x, state)
        return jnp.mean(y * y), state

    def step(params: Any, state: eqx.nn.State, moments: Any, x: Array) -> Any:
        grads, state = jax.grad(loss, has_aux=True)(params, state, x)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), state, moments

    start = time.perf_counter()
    compiled = jax.jit(step).lower(params, state, moments, x).compile()
    seconds = time.perf_counter() - start
    return lambda: jax.block_until_ready(compiled(params, state, moments, x)), seconds
