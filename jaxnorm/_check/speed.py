"""Each layer's time, forward plus backward, beside Flax's."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxnorm._check.accuracy import Faults
from jaxnorm._check.cases import RACES, Race
from jaxnorm._check.steps import NotServed, check_device, compile_step, first_line

Times = dict[str, float]  # seconds, for Flax and for each backend that serves the layer

_ROUNDS, _CALLS = 7, 4


def _seconds(call: Callable[[], object]) -> float:
    """Several calls are queued at once, so that an accelerator need not wait for Python."""
    start = time.perf_counter()
    for _ in range(_CALLS):
        result = call()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / _CALLS


def _race(race: Race, shape: tuple[int, ...], dtype: str, faults: dict[str, Faults]) -> Times:
    example = np.random.default_rng(0).normal(size=race.example).astype(jnp.dtype(dtype))
    arrays = [jnp.broadcast_to(values, shape) for values in (example[::-1], example)]
    # With float64 parameters, as 64-bit mode would make them, Flax would compute in float64.
    arrays += [jnp.ones(shape[-1], "float32"), jnp.zeros(shape[-1], "float32")]
    steps = {"Flax": compile_step(race.flax, "xla", arrays)}
    for backend in faults:
        try:
            step = compile_step(race.layer, backend, arrays)
            jax.block_until_ready(step(*arrays))
            steps[backend] = step
        except NotServed:
            continue
        except Exception as error:  # a compiler or a driver, which may raise anything
            where = f"{race.name} of {dtype}{list(shape)} on the {backend} backend"
            faults[backend].broken.append(f"{where}: {first_line(error)}")
            check_device()
    rounds = [{n: _seconds(partial(s, *arrays)) for n, s in steps.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in steps}


def measure(faults: dict[str, Faults]) -> Iterator[Times]:
    """Times the backends that `faults` names, and prints a table as it goes."""
    values, dtype = (2**21, "float32") if jax.default_backend() == "cpu" else (2**26, "bfloat16")
    print(f"\nForward plus backward in {dtype}: how many times as fast as Flax.\n")
    print(
        "| Layer | Shape | Flax, ms |",
        " | ".join(faults),
        "|\n|---|---|" + "--:|" * (len(faults) + 1),
    )
    for race in RACES:
        shape = (values // math.prod(race.example), *race.example)
        times = _race(race, shape, dtype, faults)
        cells = [f"{times['Flax'] / times[b]:.2f}" if b in times else "-" for b in faults]
        print(
            f"| {race.name} | {shape} | {times['Flax'] * 1e3:.2f} |",
            " | ".join(cells),
            "|",
            flush=True,
        )
        yield times
