"""Counts the GPU memory traffic of Flax's layers and jaxnorm's, on a machine without a GPU.

    python examples/benchmarks/gpu_passes.py TARGET.txtpb

XLA compiles each layer, forward plus backward, for the card that TARGET describes. Each launch
in the result is charged for what it reads and writes, in units of the input's size: passes.
Caches are ignored and nothing is run. docs/gpu.md lists the packages that this needs.
"""

import argparse
import math
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cases
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import topologies

import jaxnorm

Layer = Callable[..., Any]  # (x, scale, bias) -> y, or (x, residual, scale, bias) -> (y, total)


class Instruction(NamedTuple):
    """A line of HLO."""

    name: str
    opcode: str
    operands: list[str]
    size: int  # of the result, in bytes
    callee: str | None


def parse(hlo: str) -> dict[str, list[Instruction]]:
    """The computations of a module by name, with the main one under "ENTRY"."""
    computations: dict[str, list[Instruction]] = {}
    for title, body in re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", hlo, re.M | re.S):
        computations[title] = []
        for line in body.splitlines():
            name, equals, definition = line.partition(" = ")
            if equals and (call := re.search(r" ([a-z][a-z\d-]*)\(([^)]*)\)", definition)):
                callee = re.search(r"calls=(%[^\s,]+)", definition)
                operands = re.findall(r"%[^\s,]+", call[2])
                size = byte_size(definition[: call.start()])
                computations[title].append(
                    Instruction(name.split()[-1], call[1], operands, size, callee and callee[1])
                )
    return computations


def byte_size(types: str) -> int:
    """The size of a type such as `bf16[8,128]`, or of a tuple of them."""
    total = 0
    for element, shape in re.findall(r"(\w+)\[(.*?)\]", types):
        bits = 8 if element == "pred" else int(re.findall(r"\d+", element)[0])
        total += math.prod(map(int, re.findall(r"\d+", shape))) * bits // 8
    return total


def bytes_read(body: list[Instruction]) -> float:
    """What a fusion reads of its parameters: all of each, unless only slices of it are used."""
    sizes = {line.name: line.size for line in body}
    used = Counter({body[-1].name: 1.0})
    for line in reversed(body):
        share = min(used[line.name], 1)
        for operand in set(line.operands):
            used[operand] += share * (line.size / sizes[operand] if line.opcode == "slice" else 1)
    return sum(min(used[line.name], 1) * line.size for line in body if line.opcode == "parameter")


def bytes_moved(hlo: str) -> float:
    """What all the launches of a compiled program read and write."""
    computations = parse(hlo)
    sizes = {line.name: line.size for line in computations["ENTRY"]}
    total = 0.0
    for line in computations["ENTRY"]:
        if line.opcode == "fusion":
            total += line.size + bytes_read(computations[line.callee])
        elif line.opcode in ("while", "conditional", "call"):
            raise ValueError(f"cannot count the traffic inside {line.name}")
        elif line.opcode not in ("bitcast", "constant", "get-tuple-element", "parameter", "tuple"):
            total += line.size + sum(sizes[operand] for operand in set(line.operands))
    return total


class Case(NamedTuple):
    name: str
    shape: tuple[int, ...]
    flax: Layer
    ours: Layer
    inputs: int = 1  # arrays of the given shape, in and out alike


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


IMAGE_CASES = [
    Case("batch norm, ReLU", (256, 56, 56, 64), from_flax("batch", jax.nn.relu), batch_norm_relu),
    Case(
        "group norm, SiLU",
        (32, 64, 64, 320),
        from_flax("group", jax.nn.silu),
        partial(jaxnorm.group_norm, num_groups=cases.GROUPS, activation="silu"),
    ),
    Case("LRN", (512, 27, 27, 96), from_flax("lrn"), lambda x, *_: jaxnorm.local_response_norm(x)),
]


def count_passes(case: Case, layer: Layer, dtype: str, card: jax.Device) -> float:
    def training_step(inputs: list[Array], cotangents: list[Array]) -> Any:
        outputs, backward = jax.vjp(lambda *args: jax.tree.leaves(layer(*args)), *inputs)
        # The rest of a network lies between the two directions, so they cannot share a launch.
        outputs, cotangents = lax.optimization_barrier((outputs, cotangents))
        # x and a residual have one gradient between them. Returning it twice would cost a copy.
        return outputs, backward(cotangents)[case.inputs - 1 :]

    placed = partial(jax.ShapeDtypeStruct, sharding=jax.sharding.make_single_device_sharding(card))
    arrays = [placed(case.shape, dtype)] * case.inputs
    parameters = [placed(case.shape[-1:], jnp.float32)] * 2
    program = jax.jit(training_step).lower(arrays + parameters, arrays).compile()
    return bytes_moved(program.as_text()) / (math.prod(case.shape) * jnp.dtype(dtype).itemsize)


def kernel_columns(case: Case, dtype: str, card: jax.Device) -> list[str]:
    """The kernels' passes, and their registers and spills as the CUDA assembler reports them."""
    # The report is printed from C++, so it has to be caught at the file descriptor.
    os.environ["MOSAIC_GPU_DUMP_PTXAS"] = "1"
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
    registers = [int(n) for n in re.findall(r"Used (\d+) registers", log)]
    spills = [int(n) for n in re.findall(r"(\d+) bytes spill stores", log)]
    if not spills:
        raise RuntimeError(f"the assembler left no report for {case.name} of shape {case.shape}")
    return [f"{passes:.2f}", str(max(registers)), str(sum(spills))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", type=Path, help="an XLA GpuTargetConfigProto, as text")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--widths", type=int, nargs="+", default=[4096], help="of the row layers")
    args = parser.parse_args()
    if not args.target.is_file():
        parser.error(f"{args.target} is not a file")

    jax.config.update("jax_platforms", "cpu")
    target = args.target.read_text()
    machine = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=target)
    card = machine.devices[0]
    print(f"Passes, forward plus backward: {args.dtype}, {card.device_kind}, jax {jax.__version__}")
    print("\n| Layer | Shape | Flax | jaxnorm, XLA | jaxnorm, kernel | Registers | Bytes spilled |")
    print("|---" * 7 + "|")
    for case in [case for width in args.widths for case in row_cases(width)] + IMAGE_CASES:
        with jaxnorm.use_backend("xla"):
            plain = [count_passes(case, f, args.dtype, card) for f in (case.flax, case.ours)]
        kernel = [""] * 3 if case in IMAGE_CASES else kernel_columns(case, args.dtype, card)
        cells = [case.name, str(case.shape), *(f"{passes:.2f}" for passes in plain), *kernel]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
