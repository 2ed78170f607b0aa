"""Adds up what the launches of a compiled GPU program read and write."""

import math
import re
from collections import Counter
from typing import NamedTuple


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
