"""Times what a mask, a skip or an activation adds to a norm, and what narrow groups cost.

Both passes count. The options' input fits in the cache, where they cost the most.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import cases
import jax
import jax.numpy as jnp
import timing
from jax import Array

import jaxnorm

SHAPE = (256, 768)
LAYERS = {
    "layer": lambda x, scale, bias, _, **options: (
        jaxnorm.layer_norm(x, scale, bias, **options),
        None,
    ),
    "batch": partial(jaxnorm.batch_norm, training=True),
}


def step(
    layer: Callable[..., Any], arrays: dict[str, Array], shape: Any = SHAPE, **options: Any
) -> Callable[[], object]:
    def run(arrays: dict[str, Array], *inputs: Any) -> Any:
        return cases.with_gradient(partial(layer, **arrays, **options))(*inputs)

    x, parameter = jax.random.normal(jax.random.key(0), shape), jnp.ones(shape[-1])
    inputs = (arrays, x + 1, x, parameter, parameter / 2, jaxnorm.init_stats(shape[-1]))
    compiled = jax.jit(run).lower(*inputs).compile()
    return lambda: jax.block_until_ready(compiled(*inputs))


def in_groups(x: Array, scale: Array, bias: Array, _: Any) -> tuple[Array, None]:
    return jaxnorm.group_norm(x, scale, bias, num_groups=x.shape[-1] // 8), None


def compare_narrow_groups() -> None:
    print("\n| Shape | Groups of 8, over layer norm |\n|---|--:|")
    for shape in (64, 256), SHAPE, (4096, 256), (16384, 512):
        steps = {"layer": step(LAYERS["layer"], {}, shape), "group": step(in_groups, {}, shape)}
        times = timing.race(steps, rounds=15)
        print(f"| {shape} | {times['group'] / times['layer']:.2f} |")


def main() -> None:
    timing.restart_with_allocator_settings()
    mask = jnp.arange(SHAPE[0])[:, None] % 64 < 48
    print("| Layer | Plain, ms | Padding mask | ReLU | SiLU | Skip |\n|---|" + "--:|" * 5)
    for name, layer in LAYERS.items():
        steps = {
            "plain": step(layer, {}),
            "mask": step(layer, {"mask": mask}),
            "relu": step(layer, {}, activation="relu"),
            "silu": step(layer, {}, activation="silu"),
            "skip": step(layer, {"skip": jnp.ones(SHAPE)}),
        }
        plain, *others = timing.race(steps, rounds=15).values()
        added = (f"{seconds / plain - 1:+.0%}" for seconds in others)
        print(f"| {name} {SHAPE} | {plain * 1e3:.2f} |", " | ".join(added), "|")
    compare_narrow_groups()


if __name__ == "__main__":
    main()
