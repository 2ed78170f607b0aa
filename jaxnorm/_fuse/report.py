"""What `fuse` finds in a program, as rows for a person to read."""

import itertools
import math
import os
import sys
import textwrap
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from jax.extend.core import Var

from jaxnorm._core import derivatives
from jaxnorm._fuse import equations
from jaxnorm._fuse.equations import Equation
from jaxnorm._fuse.matching import DIFFERENTIATED
from jaxnorm._fuse.packages import OURS, is_users, package
from jaxnorm._fuse.patch import Patch
from jaxnorm._fuse.replacement import Parameter
from jaxnorm._fuse.splicing import FUSED_SCOPE
from jaxnorm._fuse.survey import Around, Kept, Nested, Site, Survey

_ALREADY = "it is one of jaxnorm's layers already"


@dataclass(frozen=True)
class Row:
    """A norm, or code that looks like one. What is not known of it is `None`.

    Attributes:
        status: `"fused"`, or `"kept"` if the code runs as it was written.
        layer: The name of the function that computes the same, such as `"rms_norm"`.
        neighbours: What else its call does: `"residual"`, `"mask"`, `"scale"`, `"bias"`, `"skip"`,
            `"relu"` or `"silu"`.
        file: Where your code has the norm, or calls a framework's.
        line: Likewise.
        reason: Why it is kept, or what it was proved to be. The wording may change.
        module: The names of the scopes around it, such as `"Block/LayerNorm_0"`, or `""`.
        shape: That of its input. A group norm's has the channels split into groups.
        axes: Those of `shape` that the statistics are taken over.
        dtype: The name of its input's dtype.
        epsilon: As the code has it, and 0 if there is none.
        parameters: The paths of its scale and bias, such as `"args[0]['norm']['scale']"`.
        backend: What runs a fused norm on the default device: `"cpu"` or `"gpu"` for a kernel, or
            `"xla"` or `"autodiff"`.
        error: From `verify`, the larger relative error of its value and its gradients, as written.
        fused_error: The same under `fuse`.
    """

    status: Literal["fused", "kept"]
    layer: str
    neighbours: tuple[str, ...]
    file: str
    line: int
    reason: str
    module: str = ""
    shape: tuple[int, ...] | None = None
    axes: tuple[int, ...] | None = None
    dtype: str | None = None
    epsilon: float | None = None
    parameters: tuple[str, ...] = ()
    backend: str | None = None
    error: float | None = None
    fused_error: float | None = None


class Finding(NamedTuple):
    """A mistake in a norm.

    Attributes:
        kind: `"overflow"`, `"cancellation"`, `"epsilon"`, `"gradient"`, `"one value"`, `"axes"` or
            `"momentum"`, or `"inaccurate"` from `verify`.
        file: Where your code makes the mistake, or calls the framework's layer that does.
        line: Likewise.
        message: What goes wrong, what to write, and whether `fuse` mends it. The wording may
            change.
    """

    kind: str
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        text = f"{_where(self)}: {self.kind}: {self.message}"
        return textwrap.fill(text, 100, subsequent_indent="    ", break_on_hyphens=False)


@dataclass(frozen=True)
class Audit:
    """The norms of a program. Print it for a table, in which rows that are alike share a line.

    Attributes:
        rows: A `Row` for each norm that was found or suspected, in the order of the program. A
            loop's body counts once.
        findings: A `Finding` for each mistake. Norms that share a line of code share its findings.
    """

    rows: tuple[Row, ...]
    findings: tuple[Finding, ...] = ()

    def __str__(self) -> str:
        alike = defaultdict(list)
        for row in self.rows:
            status = f"{row.status} ({row.backend})" if row.backend else row.status
            neighbours = ", ".join(row.neighbours) or "-"
            alike[status, row.layer, neighbours, _where(row), row.reason].append(row)
        is_measured = any(row.error is not None for row in self.rows)
        last = ("error", "fused error") if is_measured else ("reason",)
        table = [("count", "status", "layer", "neighbours", "where", *last)]
        for (*cells, reason), group in alike.items():
            errors = (_worst(row.error for row in group), _worst(row.fused_error for row in group))
            table.append((str(len(group)), *cells, *(errors if is_measured else [reason])))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        fused = sum(row.status == "fused" for row in self.rows)
        summary = "\n".join([*(lines if self.rows else []), f"{fused} of {len(self.rows)} fused"])
        return "\n\n".join([summary, *map(str, self.findings)])


def _where(item: Row | Finding) -> str:
    return f"{os.path.basename(item.file)}:{item.line}"


def _worst(errors: Iterable[float | None]) -> str:
    known = [error for error in errors if error is not None]
    return f"{max(known):.0e}" if known else "-"


def norm_sites(found: Survey, around: Around = ()) -> Iterator[tuple[Site, Around]]:
    """Those that get a row."""
    for site in found.sites:
        if equations.went_through(site.anchor, "transpose"):  # it repeats the forward pass
            continue
        if isinstance(site, Nested) and not is_our_layer(site):
            for body in site.surveys:
                yield from norm_sites(body, (*around, site.anchor))
        else:
            yield site, around


def rows(found: Survey) -> Iterator[Row]:
    """With only the fields that take no further analysis."""
    return (row_of(site, around) for site, around in norm_sites(found))


def row_of(site: Site, around: Around) -> Row:
    anchor = site.anchor
    if isinstance(site, Patch):
        row = _fused(site, around)
    elif isinstance(site, Kept) and not is_our_layer(site):
        row = Row("kept", "unknown", (), *place(anchor, around), site.reason or "")
    else:
        return Row("fused", _our_layer_name(anchor), (), *place(anchor, around), _ALREADY)
    for equation in around:
        if not equations.is_entered(equation):
            return replace(row, status="kept", neighbours=(), reason=_why_not_entered(equation))
    return row


def _why_not_entered(equation: Equation) -> str:
    name = equations.name_of(equation)
    if equations.went_through(equation, "jvp"):
        return DIFFERENTIATED
    if name in equations.WITH_OWN_DERIVATIVE:
        return f"it is inside {name}, which has a derivative rule of its own"
    return f"it is inside {name}, whose body fuse leaves as it is"


def _fused(patch: Patch, around: Around) -> Row:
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
    return Row("fused", call.layer, neighbours, *place(patch.anchor, around), reason)


def is_our_layer(site: Site) -> bool:
    anchor = site.anchor
    if isinstance(site, Nested):  # a layer that no single kernel serves has a rule of its own
        bodies = map(equations.opened, equations.bodies(anchor))
        return any(body.debug_info.func_filename == derivatives.__file__ for body in bodies)
    is_call = site.route is not None if isinstance(site, Patch) else site.reason is None
    if is_call or FUSED_SCOPE in equations.scopes(anchor):
        return True
    files = (file for file, _ in equations.frames(anchor) if package(file) != "jax")
    return next(files, "").startswith((OURS + "_core", OURS + "_functional", OURS + "_backends"))


def _our_layer_name(equation: Equation) -> str:
    if route := equation.params.get("route"):
        return route.layer
    return next(
        (name for name in reversed(equations.scopes(equation)) if "norm" in name), "unknown"
    )


def place(equation: Equation, around: Around = ()) -> tuple[str, int]:
    """An equation has only the frames within its body. Failing those, it is the caller's line."""
    traced = (frame for e in (equation, *around[::-1]) for frame in equations.frames(e))
    live = (
        (frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())
    )
    return next((frame for frame in itertools.chain(traced, live) if is_users(frame[0])), ("", 0))
