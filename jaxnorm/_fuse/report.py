"""What `fuse` finds in a program, as rows for a person to read."""

import math
import os
import sysconfig
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from jax.extend.core import Var

from jaxnorm._core import derivatives
from jaxnorm._fuse import equations
from jaxnorm._fuse.equations import Equation
from jaxnorm._fuse.matching import DIFFERENTIATED
from jaxnorm._fuse.patch import Patch
from jaxnorm._fuse.replacement import Parameter
from jaxnorm._fuse.splicing import FUSED_SCOPE
from jaxnorm._fuse.survey import Kept, Nested, Survey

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


def rows(found: Survey) -> Iterator[Row]:
    for site in found.sites:
        anchor = site.anchor
        if equations.went_through(anchor, "transpose"):  # it repeats a part of the forward pass
            continue
        if isinstance(site, Patch):
            yield _fused(site)
        elif _is_our_layer(site):
            yield Row("fused", _our_layer_name(anchor), (), *_place(anchor), _ALREADY)
        elif isinstance(site, Kept):
            yield Row("kept", "unknown", (), *_place(anchor), site.reason or "")
        else:
            inner = (row for body in site.surveys for row in rows(body))
            yield from inner if equations.is_entered(anchor) else _kept_within(anchor, inner)


def _kept_within(equation: Equation, inner: Iterator[Row]) -> Iterator[Row]:
    name = equations.name_of(equation)
    if equations.went_through(equation, "jvp"):
        reason = DIFFERENTIATED
    elif name in equations.WITH_OWN_DERIVATIVE:
        reason = f"it is inside {name}, which has a derivative rule of its own"
    else:
        reason = f"it is inside {name}, whose body fuse leaves as it is"
    for row in inner:
        is_ours = row.reason == _ALREADY
        yield row if is_ours else replace(row, status="kept", neighbours=(), reason=reason)


def _fused(patch: Patch) -> Row:
    call = patch.replacement

    def has_array(parameter: Parameter) -> bool:
        return any(isinstance(patch.inputs[f.place], Var) for term in parameter for f in term)

    taken = {
        "residual": len(call.addends) == 2,
        "mask": call.mask,
        "scale": has_array(call.scale),
        "bias": call.bias,
        "skip": call.skip,
        str(call.activation): call.activation,
    }
    neighbours = tuple(name for name, operand in taken.items() if operand)
    reason = f"over {call.symbols.real(math.prod(call.shape[a] for a in call.reduced))} values"
    if call.axis_name:
        reason += f" on each shard of {', '.join(map(str, call.axis_name))}"
    return Row("fused", call.layer, neighbours, *_place(patch.anchor), reason)


def _is_our_layer(site: Kept | Nested) -> bool:
    anchor = site.anchor
    if isinstance(site, Nested):  # a layer that no single kernel serves has a rule of its own
        bodies = map(equations.opened, equations.bodies(anchor))
        return any(body.debug_info.func_filename == derivatives.__file__ for body in bodies)
    if site.reason is None or FUSED_SCOPE in equations.scopes(anchor):
        return True
    files = (file for file, _ in equations.frames(anchor) if _package(file) != "jax")
    return next(files, "").startswith((_OURS + "_core", _OURS + "_functional", _OURS + "_backends"))


def _our_layer_name(equation: Equation) -> str:
    if route := equation.params.get("route"):
        return route.layer
    return next(
        (name for name in reversed(equations.scopes(equation)) if "norm" in name), "unknown"
    )


def _package(file: str) -> str | None:
    """The installed package that a file belongs to. The standard library counts as JAX."""
    if file.startswith(_OURS):
        return "jaxnorm"
    parts = Path(file).parts
    for i, part in enumerate(parts[:-1]):
        if part in ("site-packages", "dist-packages"):
            return parts[i + 1]
    return "jax" if file.startswith(sysconfig.get_path("stdlib")) else None


def _place(equation: Equation) -> tuple[str, int]:
    frames = equations.frames(equation)
    return next((frame for frame in frames if _package(frame[0]) not in _FRAMEWORKS), ("", 0))
