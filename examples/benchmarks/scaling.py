"""How a layer's time and memory grow with its input."""

import argparse

import cases
import jax
import jax.numpy as jnp
import timing

import jaxnorm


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
    parser.add_argument("--rounds", type=int, default=15, help="turns that each size gets")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    timing.restart_with_allocator_settings()
    compare_sizes(args.rounds)


if __name__ == "__main__":
    main()
