"""Audits and fuses a small transformer with hand-written norms, and times a training step.

The model is plain JAX. Its only change is `jaxnorm.fuse` around the loss.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jaxnorm

WIDTH, HEADS = 128, 4


def layer_norm(x: Array, scale: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6) * scale


def rms_norm(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def block(x: Array, weights: dict[str, Array]) -> Array:
    h = layer_norm(x, weights["before attention"])
    q, k, v = ((h @ weights[name]).reshape(*x.shape[:2], HEADS, -1) for name in "qkv")
    x += jax.nn.dot_product_attention(rms_norm(q), rms_norm(k), v).reshape(x.shape)
    h = layer_norm(x, weights["before dense"])
    return x + jax.nn.relu(h @ weights["up"]) @ weights["down"]


def loss(params: list[dict[str, Array]], x: Array) -> Array:
    y = x
    for weights in params:
        y = block(y, weights)
    return jnp.mean((y[:, :-1] - x[:, 1:]) ** 2)


def first_weights(key: Array) -> dict[str, Array]:
    matrices = jax.random.normal(key, (5, WIDTH, WIDTH)) / WIDTH**0.5
    scales = dict.fromkeys(("before attention", "before dense"), jnp.ones(WIDTH))
    return dict(zip(("q", "k", "v", "up", "down"), matrices, strict=True)) | scales


def training_step(loss: Callable[..., Array]) -> Callable[..., Any]:
    @jax.jit
    def step(params: Any, x: Array) -> Any:
        value, grads = jax.value_and_grad(loss)(params, x)
        return value, jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50, help="to time, for each version")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    params = [first_weights(key) for key in jax.random.split(jax.random.key(0), 2)]
    x = jax.random.normal(jax.random.key(1), (32, 32, WIDTH))
    print(jaxnorm.audit(loss, params, x), end="\n\n")

    versions = {"as written": training_step(loss), "fused": training_step(jaxnorm.fuse(loss))}
    losses = {name: step(params, x)[0] for name, step in versions.items()}  # this compiles them
    times: dict[str, list[float]] = {name: [] for name in versions}
    for _ in range(steps):
        for name, step in versions.items():
            start = time.perf_counter()
            jax.block_until_ready(step(params, x))
            times[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        print(f"{name}: loss {losses[name]:.5f}, {seconds * 1e3:.1f} ms a step")
    print(f"speed-up: {medians['as written'] / medians['fused']:.2f}")


if __name__ == "__main__":
    main()
