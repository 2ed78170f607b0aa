"""What `fuse` finds in a program, as rows for a person to read."""

import os
import sysconfig
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from jaxnorm._fuse.layouts import span
from jaxnorm._fuse.matching import DIFFERENTIATED, Norm
from jaxnorm._fuse.program import Step
from jaxnorm._fuse.rewriting import Rewritten, is_new, layer_name

# A row points at the code that called these packages.
_FRAMEWORKS = {"jax", "jaxnorm", "flax", "haiku", "equinox", "keras", "jaxtyping"}
_OURS = str(Path(__file__).parents[1]) + os.sep
_ALREADY = "it is one of jaxnorm's layers already"


@dataclass(frozen=True)
class Row:
    """A norm, or code that looks like one.

    Attributes:
        status: `"fused"`, or `"kept"` if the code runs as it was written.
        layer: The name of the function that computes the same, such as `"rms_norm"`.
        neighbours: What else its call does: `"residual"`, `"mask"`, `"scale"`, `"bias"`, `"skip"`,
            `"relu"` or `"silu"`.
        file: Where your code has the norm, or calls a framework's.
        line: Likewise.
        reason: Why it is kept, or what it was proved to be. The wording may change.
    """

    status: Literal["fused", "kept"]
    layer: str
    neighbours: tuple[str, ...]
    file: str
    line: int
    reason: str


@dataclass(frozen=True)
class Audit:
    """What `fuse` would do. Print it for a table, in which rows that are alike share a line.

    Attributes:
        rows: A row for each norm that was found or suspected, in the order of the program. Each has
            a `status`, `layer`, `neighbours`, `file`, `line` and `reason`. A loop's body counts
            once.
    """

    rows: tuple[Row, ...]

    def __str__(self) -> str:
        table = [("count", "status", "layer", "neighbours", "where", "reason")]
        for row, count in Counter(self.rows).items():
            where = f"{os.path.basename(row.file)}:{row.line}"
            neighbours = ", ".join(row.neighbours) or "-"
            table.append((str(count), row.status, row.layer, neighbours, where, row.reason))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        fused = sum(row.status == "fused" for row in self.rows)
        return "\n".join([*(lines if self.rows else []), f"{fused} of {len(self.rows)} fused"])


def rows(body: Rewritten) -> Iterator[Row]:
    for step in body.program.steps:
        finding = body.findings.get(step)
        if isinstance(finding, Norm):
            yield _fused(finding)
        elif (step.holds_our_layer or (finding and _is_ours(step))) and not step.is_differentiated:
            scopes = str(step.source.name_stack).split("/")
            layer = next((name for name in reversed(scopes) if "norm" in name), "unknown")
            yield Row("fused", layer, (), *_place(step), _ALREADY)
        elif finding or step.kind == "norm":
            yield _kept(step, finding or DIFFERENTIATED)
        else:
            for _, inner in body.bodies(step):
                yield from rows(inner) if step.is_entered else _kept_within(step, inner)


def _kept_within(step: Step, body: Rewritten) -> Iterator[Row]:
    reason = f"it is inside {step.name}, which has a derivative rule of its own"
    if step.is_differentiated:
        reason = DIFFERENTIATED
    return (replace(row, status="kept", neighbours=(), reason=reason) for row in rows(body))


def _kept(step: Step, reason: str) -> Row:
    return Row("kept", "unknown", (), *_place(step), reason)


def _fused(norm: Norm) -> Row:
    taken = {
        "residual": norm.addends,
        "mask": norm.divisor.squares.mask,
        "scale": norm.scale.factors(),
        "bias": norm.bias.terms,
        "skip": norm.skip,
        str(norm.activation): norm.activation,
    }
    neighbours = tuple(name for name, operand in taken.items() if operand)
    reason = f"over {norm.x.size // span(norm.statistics.kept)} values"
    if names := norm.divisor.squares.sync.names:
        reason += f" on each shard of {', '.join(sorted(map(str, names)))}"
    reason = reason if is_new(norm) else _ALREADY
    return Row("fused", layer_name(norm), neighbours, *_place(norm.anchor), reason)


def _package(file: str) -> str | None:
    """The installed package that a file belongs to. The standard library counts as JAX."""
    if file.startswith(_OURS):
        return "jaxnorm"
    parts = Path(file).parts
    for i, part in enumerate(parts[:-1]):
        if part in ("site-packages", "dist-packages"):
            return parts[i + 1]
    return "jax" if file.startswith(sysconfig.get_path("stdlib")) else None


def _is_ours(step: Step) -> bool:
    files = (file for file, _ in step.frames() if _package(file) != "jax")
    return next(files, "").startswith((_OURS + "_core", _OURS + "_functional", _OURS + "_backends"))


def _place(step: Step) -> tuple[str, int]:
    frames = (frame for frame in step.frames() if _package(frame[0]) not in _FRAMEWORKS)
    return next(frames, ("", 0))
