"""Whole models on jaxnorm's layers and on Flax's: training steps, memory and scaling."""

import argparse
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import cases
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import timing
from jax import Array

import jaxnorm.linen

LIBRARIES = {"jaxnorm": jaxnorm.linen, "Flax": nn}


class Stack(nn.Module):
    norms: ModuleType

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(8):
            x = nn.Dense(x.shape[-1])(self.norms.LayerNorm()(x))
        return x


class Transformer(nn.Module):
    norms: ModuleType

    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        for _ in range(4):
            x += nn.SelfAttention(num_heads=4)(self.norms.LayerNorm()(x))
            x += nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(self.norms.LayerNorm()(x))))
        return self.norms.LayerNorm()(x)


class ResNet(nn.Module):
    norms: ModuleType

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def unit(x: Array, width: int, stride: int = 1) -> Array:
            x = nn.Conv(width, (3, 3), stride, use_bias=False)(x)
            return self.norms.BatchNorm(use_running_average=False)(x)

        for width, stride in [(16, 1), (32, 2), (64, 2)]:
            x = nn.relu(unit(x, width, stride))
            x = nn.relu(x + unit(nn.relu(unit(x, width)), width))
        return nn.Dense(10)(x.mean((1, 2)))


def gradient(model: nn.Module, variables: Any, x: Array) -> Any:
    def loss(params: Any) -> tuple[Array, Any]:
        y, updates = model.apply({**variables, "params": params}, x, mutable="batch_stats")
        return jnp.mean(y * y), updates

    return jax.grad(loss, has_aux=True)(variables["params"])


def training_step(model: nn.Module, x: Array) -> Callable[[], object]:
    optimizer, variables = optax.adam(1e-3), jax.jit(model.init)(jax.random.key(0), x)
    moments = optimizer.init(variables["params"])

    @jax.jit
    def step(variables: Any, moments: Any, x: Array) -> Any:
        grads, stats = gradient(model, variables, x)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(variables["params"], updates), stats, moments

    return lambda: jax.block_until_ready(step(variables, moments, x))


def compare_steps(rounds: int) -> None:
    for model, shape in [(Transformer, (16, 64, 128)), (ResNet, (32, 32, 32, 3))]:
        x = jax.random.normal(jax.random.key(0), shape)
        steps = {name: training_step(model(norms), x) for name, norms in LIBRARIES.items()}
        ours, flax = timing.race(steps, rounds).values()
        print(
            f"{model.__name__} step on {shape}: {ours * 1e3:.1f} ms, Flax {flax * 1e3:.1f} ms, "
            f"{flax / ours:.2f} times as fast"
        )


def compare_memory() -> None:
    x = jax.ShapeDtypeStruct((4096, 768), "float32")

    def temporary(model: nn.Module) -> float:
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        compiled = jax.jit(partial(gradient, model)).lower(variables, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes / 1e6

    ours, flax = (temporary(Stack(norms)) for norms in LIBRARIES.values())
    print(
        f"Temporary memory of the gradient of 8 layer-norm and dense blocks on {x.shape}: "
        f"{ours:.0f} MB, Flax {flax:.0f} MB, ratio {ours / flax:.2f}"
    )


def compare_sizes(rounds: int) -> None:
    """Both sizes are beyond the caches, which would otherwise flatter the smaller."""
    shapes = {"layer": (8192, 768), "batch": (32, 56, 56, 64), "lrn": (96, 27, 27, 96)}
    for layer, (batch, *rest) in shapes.items():
        calls, memory = {}, []
        for factor in (1, 10):
            case = cases.Case(layer, (batch * factor, *rest))
            x, ones = jax.random.normal(jax.random.key(0), case.shape), jnp.ones(rest[-1])
            args = (x + 1, x, ones, ones, jaxnorm.init_stats(rest[-1]))
            compiled = jax.jit(cases.with_gradient(cases.ours(case))).lower(*args).compile()
            calls[str(case)] = lambda f=compiled, args=args: jax.block_until_ready(f(*args))
            analysis = compiled.memory_analysis()
            memory.append(analysis.temp_size_in_bytes + analysis.output_size_in_bytes)
        small, large = timing.race(calls, rounds).values()
        print(
            f"Ten times the input of {layer} {(batch, *rest)}: {large / small:.1f} times the time, "
            f"{memory[1] / memory[0]:.1f} times the memory"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="turns that each contender gets")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    timing.restart_with_allocator_settings()
    compare_memory()
    compare_steps(args.rounds)
    compare_sizes(args.rounds)


if __name__ == "__main__":
    main()
