"""Times a whole Adam step of small models, as they are written and with `jaxnorm.fuse`.

Each model has these versions. "own" has its framework's norms, or inline ones, and "fuse" is that
under `fuse`. "import" has jaxnorm's layers in their place, and "by hand" also passes those their
activation, skip, residual and modulation. "none" has no norms. The share removed is
(own - fuse) / (own - none): how much of the norms' cost is gone.
"""

import argparse
import importlib.util
import math
import os
import re
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import networks
import optax
import timing
from jax import Array

import jaxnorm

VERSIONS = ("none", "own", "fuse", "import", "by hand")
COLUMNS = ["Own, ms", "No norms, ms", "Speed-up", "Cost removed", "Import", "By hand"]
COLUMNS += ["Memory", "Compiling"]


def adam_step(model: networks.Model, *, fused: bool) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The step, and its arguments but `x`."""
    optimizer = optax.adam(1e-3)

    def loss(params: Any, state: Any, x: Array) -> Any:
        y, state = model.apply(params, state, x)
        return jnp.mean(y * y), state

    def step(params: Any, state: Any, moments: Any, x: Array) -> Any:
        grads, state = jax.grad(jaxnorm.fuse(loss) if fused else loss, has_aux=True)(
            params, state, x
        )
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), state, moments

    return step, (model.params, model.state, jax.jit(optimizer.init)(model.params))


class Compiled(NamedTuple):
    run: Callable[[], object]
    seconds: float  # to trace and compile
    temporary_bytes: int


def compile_version(build: Any, version: str, x: Array) -> Compiled | None:
    model = build("own" if version == "fuse" else version, x)
    if model is None:
        return None
    step, arguments = adam_step(model, fused=version == "fuse")
    start = time.perf_counter()
    compiled = jax.jit(step).lower(*arguments, x).compile()
    seconds = time.perf_counter() - start
    memory = compiled.memory_analysis().temp_size_in_bytes
    return Compiled(lambda: jax.block_until_ready(compiled(*arguments, x)), seconds, memory)


def measure(name: str, build: Any, shape: tuple[int, ...], args: Any) -> list[float]:
    """A figure for each column, or NaN, all from the run with the median speed-up."""
    batch = int(name == "Recurrent cell")
    shape = tuple(math.ceil(n * args.batch) if i == batch else n for i, n in enumerate(shape))
    x = jax.random.normal(networks.KEY, shape)
    with jaxnorm.use_backend(args.backend, fallback=True):
        versions = {version: compile_version(build, version, x) for version in VERSIONS}
    steps = {version: step.run for version, step in versions.items() if step}
    runs = [timing.alternate(steps, args.seconds, args.rounds) for _ in range(args.runs)]
    times = sorted(runs, key=lambda times: times["own"] / times["fuse"])[len(runs) // 2]
    none, own, *others = (times.get(version, math.nan) for version in VERSIONS)
    speed_ups = [own / seconds for seconds in others]
    fused, plain = versions["fuse"], versions["own"]
    costs = fused.temporary_bytes / plain.temporary_bytes, fused.seconds / plain.seconds
    removed = 100 * (own - others[0]) / (own - none)
    return [own * 1e3, none * 1e3, speed_ups[0], removed, *speed_ups[1:], *costs]


def print_row(label: str, figures: list[float]) -> None:
    forms = ["{:.1f}", "{:.1f}", "{:.2f}", "{:.0f}%", *["{:.2f}"] * 4]
    cells = (
        "" if math.isnan(n) else form.format(n) for form, n in zip(forms, figures, strict=True)
    )
    print(f"| {label:<16} |", " | ".join(f"{cell:>6}" for cell in cells), "|", flush=True)


def compare_memory() -> None:
    x = jax.ShapeDtypeStruct((4096, 768), "float32")
    model = networks.build(networks.Stack, "own", jnp.ones((1, 768)))

    def megabytes(fused: bool) -> float:
        step, arguments = adam_step(model, fused=fused)
        return (
            jax.jit(step).lower(*arguments, x).compile().memory_analysis().temp_size_in_bytes / 1e6
        )

    print(
        f"Temporary memory of 8 layer-norm and dense blocks on {x.shape}: "
        f"{megabytes(True):.0f} MB with fuse, {megabytes(False):.0f} MB without"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="models whose name matches")
    parser.add_argument("--seconds", type=float, default=4, help="of steps, in each run of a model")
    parser.add_argument("--rounds", type=int, help="or this many steps for each version")
    parser.add_argument("--runs", type=int, default=3, help="for each model; the median is shown")
    parser.add_argument("--batch", type=float, default=1, help="multiplies each batch size")
    parser.add_argument("--backend", default="auto", choices=["auto", "xla", "cpu", "gpu"])
    args = parser.parse_args()
    models = dict(networks.NETWORKS)
    if all(map(importlib.util.find_spec, ("equinox", "haiku"))):  # .ci/gpu runs without them
        models |= importlib.import_module("other_networks").NETWORKS
    names = [name for name in models if re.search(args.only, name)]
    if not names or min(args.seconds, args.batch, args.runs) <= 0:
        parser.error("nothing to measure: check --only, --seconds, --runs and --batch")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} CPU cores")
    compare_memory()
    print("\n| Model |", " | ".join(COLUMNS), "|\n|---|" + "--:|" * len(COLUMNS))
    rows = []
    for name in names:
        rows.append(measure(name, *models[name], args))
        print_row(name, rows[-1])
    columns = [
        [n for n in column if not math.isnan(n)] or [math.nan] for column in zip(*rows, strict=True)
    ]
    for label, summary in (("Median", statistics.median), ("Mean", statistics.mean)):
        print_row(label, [math.nan, math.nan, *map(summary, columns[2:])])


if __name__ == "__main__":
    main()
