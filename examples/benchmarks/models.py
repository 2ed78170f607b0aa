"""Times a whole Adam step of small models: with Flax's norms, with jaxnorm's, and with none.

"Import" changes only the import. "Fused" also passes the norms their activation, skip, residual and
modulation. "Patched" is Flax's model after `patch`. Each is Flax's time over its own, and the share
removed is (Flax - jaxnorm) / (Flax - none): how much of the norms' cost is gone.
"""

import argparse
import math
import os
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import networks
import optax
import timing
from jax import Array

import jaxnorm.linen

Times = dict[str, float]
EQUINOX = ("Equinox CNN", "Equinox transformer")


def gradient(model: nn.Module, variables: Any, x: Array) -> Any:
    def loss(params: Any) -> tuple[Array, Any]:
        y, updates = model.apply({**variables, "params": params}, x, mutable="batch_stats")
        return jnp.mean(y * y), updates

    return jax.grad(loss, has_aux=True)(variables["params"])


def training_step(model: nn.Module, x: Array) -> tuple[Callable[[], object], float]:
    """A call that runs one step, and the seconds that tracing and compiling it took."""
    optimizer, variables = optax.adam(1e-3), jax.jit(model.init)(jax.random.key(0), x)
    moments = jax.jit(optimizer.init)(variables["params"])

    def step(variables: Any, moments: Any, x: Array) -> Any:
        grads, stats = gradient(model, variables, x)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(variables["params"], updates), stats, moments

    start = time.perf_counter()
    compiled = jax.jit(step).lower(variables, moments, x).compile()
    seconds = time.perf_counter() - start
    return lambda: jax.block_until_ready(compiled(variables, moments, x)), seconds


def measure(name: str, args: argparse.Namespace) -> tuple[Times, Times]:
    """Each contender's seconds for a step, and for compiling it."""
    network, shape = networks.NETWORKS[name]
    batch = 1 if network is networks.Recurrent else 0
    shape = tuple(math.ceil(n * args.batch) if i == batch else n for i, n in enumerate(shape))
    x = jax.random.normal(jax.random.key(0), shape)
    models = {
        "none": network(networks.NONE),
        "Flax": network(networks.FLAX),
        "import": network(networks.OURS),
        "fused": network(networks.FUSED),
        "patched": jaxnorm.linen.patch(network(networks.FLAX)),
    }
    steps, compiling = {}, {}
    for contender, model in models.items():
        with jaxnorm.use_backend(args.backend, fallback=True):
            steps[contender], compiling[contender] = training_step(model, x)
    return timing.alternate(steps, args.seconds, args.rounds), compiling


def print_row(label: str, ms: list[str], results: list[tuple[Times, Times]]) -> None:
    def speed(name: str) -> str:
        return f"{statistics.geometric_mean(t['Flax'] / t[name] for t, _ in results):.2f}"

    def removed(name: str) -> str:
        shares = ((t["Flax"] - t[name]) / (t["Flax"] - t["none"]) for t, _ in results)
        return f"{statistics.mean(shares):.0%}"

    compiling = statistics.geometric_mean(c["import"] / c["Flax"] for _, c in results)
    cells = [*ms, speed("import"), removed("import"), speed("fused"), removed("fused")]
    cells += [speed("patched"), f"{compiling:.2f}"]
    print(f"| {label:<16} |", " | ".join(f"{cell:>6}" for cell in cells), "|", flush=True)


def compare_steps(names: list[str], args: argparse.Namespace) -> None:
    columns = ["Flax, ms", "No norms, ms", "Import", "Removed", "Fused", "Removed", "Patched"]
    print("\n| Model |", " | ".join([*columns, "Compiling, over Flax's"]), "|")
    print("|---|" + "--:|" * (len(columns) + 1))
    results = []
    for name in names:
        results.append(measure(name, args))
        print_row(name, [f"{results[-1][0][c] * 1e3:.2f}" for c in ("Flax", "none")], results[-1:])
    print_row("Mean", ["", ""], results)


def compare_equinox(names: list[str], args: argparse.Namespace) -> None:
    import equinox_models  # late, so that the other models need no Equinox

    print("\n| Model | Equinox, ms | No norms, ms | Import | Removed | Compiling, over Equinox's |")
    print("|---|" + "--:|" * 5)
    for name in names:
        network, (batch, *example) = equinox_models.NETWORKS[name]
        x = jax.random.normal(jax.random.key(0), (math.ceil(batch * args.batch), *example))
        steps, compiling = {}, {}
        for contender, library in equinox_models.LIBRARIES.items():
            with jaxnorm.use_backend(args.backend, fallback=True):
                steps[contender], compiling[contender] = equinox_models.training_step(
                    network, library, x
                )
        none, own, ours = timing.alternate(steps, args.seconds, args.rounds).values()
        cells = [f"{n:.2f}" for n in (own * 1e3, none * 1e3, own / ours)]
        cells += [
            f"{(own - ours) / (own - none):.0%}",
            f"{compiling['import'] / compiling['own']:.2f}",
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


class Stack(networks.Network):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(8):
            x = nn.Dense(x.shape[-1])(self.norm("LayerNorm", x))
        return x


def compare_memory() -> None:
    x = jax.ShapeDtypeStruct((4096, 768), "float32")

    def temporary(model: nn.Module) -> float:
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        compiled = jax.jit(partial(gradient, model)).lower(variables, x).compile()
        return compiled.memory_analysis().temp_size_in_bytes / 1e6

    ours, flax = temporary(Stack(networks.OURS)), temporary(Stack(networks.FLAX))
    print(
        f"Temporary memory of the gradient of 8 layer-norm and dense blocks on {x.shape}: "
        f"{ours:.0f} MB, Flax {flax:.0f} MB, ratio {ours / flax:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="models whose name matches")
    parser.add_argument("--seconds", type=float, default=8, help="of steps for each model")
    parser.add_argument("--rounds", type=int, help="or this many steps for each contender")
    parser.add_argument("--batch", type=float, default=1, help="multiplies each batch size")
    parser.add_argument("--backend", default="auto", choices=["auto", "xla", "cpu", "gpu"])
    args = parser.parse_args()
    names, others = (
        [name for name in group if re.search(args.only, name)]
        for group in (networks.NETWORKS, EQUINOX)
    )
    if not (names or others) or min(args.seconds, args.batch) <= 0:
        parser.error("nothing to measure: check --only, --seconds and --batch")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores")
    if names:
        compare_memory()
        compare_steps(names, args)
    if others:
        compare_equinox(others, args)


if __name__ == "__main__":
    main()
