"""Counts the GPU memory traffic of Flax's layers and jaxnorm's, on a machine without a GPU.

    python examples/benchmarks/gpu_passes.py

XLA compiles each layer, forward plus backward, for an H100 or another card. Each launch in the
result is charged for what it reads and writes, in units of the input's size: passes.
Caches are ignored and nothing is run. docs/speed.md lists the packages that this needs.
"""

import argparse
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cases
import flax.linen as nn
import jax
import jax.numpy as jnp
from hlo_traffic import bytes_moved
from jax import Array, lax
from jax.experimental import topologies

import jaxnorm

H100 = Path(__file__).with_name("h100.txtpb")

Layer = Callable[..., Any]  # (x, scale, bias) -> y, or (x, residual, scale, bias) -> (y, total)


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    flax: Layer
    ours: Layer
    inputs: int = 1  # arrays of the given shape
    second_dtype: str | None = None  # if the second has one of its own


def from_flax(name: str, activation: Layer = lambda y: y) -> Layer:
    def layer(x: Array, scale: Array, bias: Array) -> Array:
        plain = cases.flax(cases.Case(name, x.shape))
        return activation(plain(x, scale, bias, jaxnorm.init_stats(scale.shape))[0])

    return layer


def flax_add_layer_norm(x: Array, residual: Array, scale: Array, bias: Array) -> Any:
    total = x + residual
    return from_flax("layer")(total, scale, bias), total


def batch_norm_relu(x: Array, scale: Array, bias: Array) -> Array:
    stats = jaxnorm.init_stats(scale.shape)
    return jaxnorm.batch_norm(x, scale, bias, stats, training=True, activation="relu")[0]


def row_cases(width: int) -> list[Case]:
    shape = (16384, width)
    return [
        Case("layer norm", shape, from_flax("layer"), jaxnorm.layer_norm),
        Case("RMS norm", shape, from_flax("rms"), lambda x, w, _: jaxnorm.rms_norm(x, w)),
        Case("residual, layer norm", shape, flax_add_layer_norm, jaxnorm.add_layer_norm, inputs=2),
    ]


def flax_skip(name: str, activation: Layer) -> Layer:
    return lambda x, skip, *parameters: activation(from_flax(name)(x, *parameters) + skip)


def batch_norm_skip(x: Array, skip: Array, scale: Array, bias: Array) -> Array:
    stats = jaxnorm.init_stats(scale.shape)
    return jaxnorm.batch_norm(x, scale, bias, stats, training=True, skip=skip, activation="relu")[0]


def with_skip(layer: Layer, **options: Any) -> Layer:
    return lambda x, skip, *parameters: layer(x, *parameters, skip=skip, **options)


def mixed(add_norm: Layer) -> Layer:
    """A float32 stream, and the layer's own dtype for the update and the result."""

    def layer(x: Array, residual: Array, scale: Array, bias: Array) -> Any:
        y, total = add_norm(x, residual, scale, bias)
        return y.astype(x.dtype), total

    return layer


def padded(layer: Callable[..., Array]) -> Layer:
    return lambda x, *parameters: layer(x, *parameters, mask=jnp.arange(len(x))[:, None] % 5 > 0)


def flax_masked(x: Array, scale: Array, bias: Array, mask: Array) -> Array:
    variables = {"params": {"scale": scale, "bias": bias}}
    return nn.LayerNorm(dtype=x.dtype).apply(variables, x, mask=mask)


ROWS, IMAGES, MAPS = (16384, 1024), (256, 56, 56, 64), (32, 64, 64, 320)
GROUP_NORM = partial(jaxnorm.group_norm, num_groups=cases.GROUPS)
OTHER_CASES = [
    Case(
        "layer norm, SiLU",
        ROWS,
        from_flax("layer", jax.nn.silu),
        partial(jaxnorm.layer_norm, activation="silu"),
    ),
    Case(
        "layer norm, ReLU",
        ROWS,
        from_flax("layer", jax.nn.relu),
        partial(jaxnorm.layer_norm, activation="relu"),
    ),
    Case(
        "RMS norm, SiLU",
        ROWS,
        from_flax("rms", jax.nn.silu),
        lambda x, w, _: jaxnorm.rms_norm(x, w, activation="silu"),
    ),
    Case(
        "layer norm, skip", ROWS, flax_skip("layer", lambda y: y), with_skip(jaxnorm.layer_norm), 2
    ),
    Case(
        "layer norm, skip, ReLU",
        ROWS,
        flax_skip("layer", jax.nn.relu),
        with_skip(jaxnorm.layer_norm, activation="relu"),
        2,
    ),
    Case(
        "layer norm, skip, SiLU",
        ROWS,
        flax_skip("layer", jax.nn.silu),
        with_skip(jaxnorm.layer_norm, activation="silu"),
        2,
    ),
    Case("layer norm, padding mask", ROWS, padded(flax_masked), padded(jaxnorm.layer_norm)),
    Case(
        "float32 residual, layer norm",
        ROWS,
        mixed(flax_add_layer_norm),
        jaxnorm.add_layer_norm,
        2,
        "float32",
    ),
    Case("batch norm, ReLU", IMAGES, from_flax("batch", jax.nn.relu), batch_norm_relu),
    Case("batch norm, skip, ReLU", IMAGES, flax_skip("batch", jax.nn.relu), batch_norm_skip, 2),
    Case(
        "group norm, SiLU",
        MAPS,
        from_flax("group", jax.nn.silu),
        partial(GROUP_NORM, activation="silu"),
    ),
    Case(
        "group norm, skip, SiLU",
        MAPS,
        flax_skip("group", jax.nn.silu),
        with_skip(GROUP_NORM, activation="silu"),
        2,
    ),
    Case(
        "instance norm, ReLU",
        MAPS,
        from_flax("instance", jax.nn.relu),
        partial(jaxnorm.instance_norm, activation="relu"),
    ),
    Case("LRN", (512, 27, 27, 96), from_flax("lrn"), lambda x, *_: jaxnorm.local_response_norm(x)),
]


def count_passes(case: Case, layer: Layer, dtype: str, card: jax.Device) -> float:
    def training_step(inputs: list[Array], cotangents: list[Array]) -> Any:
        outputs, backward = jax.vjp(lambda *args: jax.tree.leaves(layer(*args)), *inputs)
        # The rest of a network lies between the two directions, so they cannot share a launch.
        outputs, cotangents = lax.optimization_barrier((outputs, cotangents))
        # x and a residual have one gradient between them. Returning it twice would cost a copy.
        is_shared = len(outputs) == 2 and case.second_dtype is None
        return outputs, backward(cotangents)[is_shared:]

    placed = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.make_single_device_sharding(card))
    arrays = [
        placed(case.shape, kind) for kind in (dtype, case.second_dtype or dtype)[: case.inputs]
    ]
    parameters = [placed(case.shape[-1:], jnp.float32)] * 2
    outputs = len(jax.tree.leaves(jax.eval_shape(layer, *arrays, *parameters)))
    program = jax.jit(training_step).lower(arrays + parameters, arrays[:outputs]).compile()
    return bytes_moved(program.as_text()) / (math.prod(case.shape) * jnp.dtype(dtype).itemsize)


def kernel_report(case: Case, dtype: str, card: jax.Device) -> dict[str, Any]:
    """The kernels' passes, and what their PTX and its assembler show, forward and backward."""
    # Both are printed from C++, so they have to be caught at the file descriptor.
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = os.environ["MOSAIC_GPU_DUMP_PTX"] = "1"
    sys.stdout.flush()
    terminal = os.dup(1)
    with tempfile.TemporaryFile("w+") as report, jaxnorm.use_backend("gpu"):
        os.dup2(report.fileno(), 1)
        try:
            passes = count_passes(case, case.ours, dtype, card)
        finally:
            os.dup2(terminal, 1)
            os.close(terminal)
        report.seek(0)
        log = report.read()
    kernels = log.split(".visible .entry ")[1:]
    if len(kernels) != 2:
        raise RuntimeError(f"Mosaic showed no two kernels for {case.name} of shape {case.shape}")
    loads = re.findall(r"ld(?:\.global)?\.v(\d)\.b(\d+)", log)
    return {
        "passes": round(passes, 2),
        "registers": [int(n) for n in re.findall(r"Used (\d+) registers", log)],
        "barriers": [kernel.count("bar.sync") for kernel in kernels],
        "load": min(int(count) * int(bits) // 8 for count, bits in loads),
        "spills": sum(int(n) for n in re.findall(r"(\d+) bytes spill stores", log)),
    }


def open_card(target: Path = H100) -> jax.Device:
    """A device that can be compiled for, but that runs nothing."""
    jax.config.update("jax_platforms", "cpu")
    config = target.read_text()
    return topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=config
    ).devices[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "target", type=Path, nargs="?", default=H100, help="an XLA GpuTargetConfigProto, as text"
    )
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--only", default="", metavar="REGEX", help="cases whose name matches")
    parser.add_argument("--widths", type=int, nargs="+", default=[4096], help="of the row layers")
    args = parser.parse_args()
    if not args.target.is_file():
        parser.error(f"{args.target} is not a file")

    card = open_card(args.target)
    print(f"Passes, forward plus backward: {args.dtype}, {card.device_kind}, jax {jax.__version__}")
    columns = ["Layer", "Shape", "Flax", "jaxnorm, XLA", "jaxnorm, kernel"]
    columns += ["Registers", "Barriers", "Bytes in a load", "Bytes spilled"]
    print("\n|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    rows = [case for width in args.widths for case in row_cases(width)]
    for case in rows + OTHER_CASES:
        if not re.search(args.only, case.name):
            continue
        with jaxnorm.use_backend("xla"):
            plain = [count_passes(case, f, args.dtype, card) for f in (case.flax, case.ours)]
        kernel = kernel_report(case, args.dtype, card).values() if case in rows else [""] * 5
        cells = [
            case.name,
            str(case.shape),
            *(f"{passes:.2f}" for passes in plain),
            *map(str, kernel),
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
