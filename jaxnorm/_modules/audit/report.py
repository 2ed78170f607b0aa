"""What `audit` returns."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxnorm._modules.patching import Adapter

Status = Literal["patched", "adapted", "recognized", "kept"]


class Row(NamedTuple):
    path: str
    type: type
    status: Status
    reason: str
    error: float | None = None


@dataclass(frozen=True, repr=False)
class Audit:
    """What `patch` does to each norm of a model. Printed, it is a table.

    Attributes:
        rows: One for each layer, with five fields. `path` is the layer's place in the model, such
            as `"encoder/norm"`, and `type` its class. `status` is `"patched"` for a layer of
            Flax's that `patch` switches, `"adapted"` for one that has your adapter,
            `"recognized"` for a hand-written layer or RMS norm, and otherwise `"kept"`. `reason`
            says why, in words that may change. `error` is the largest relative difference between
            the replacement and the original, among the outputs and gradients, or `None` if the two
            were not compared.
        adapters: For `patch`: those that you gave, and one for each recognized class.
        ok: False if a replacement differs by more than rounding, returns another dtype, or is an
            adapter that fails to run.
    """

    rows: tuple[Row, ...]
    adapters: dict[type, Adapter]
    ok: bool

    def __repr__(self) -> str:
        alike = defaultdict(list)
        for row in self.rows:
            alike[row.type, row.status, row.reason].append(row)
        table = [["layer", "type", "status", "error", "reason"]]
        for (cls, status, reason), rows in alike.items():
            place = (rows[0].path or "(the model)") + f" and {len(rows) - 1} more" * (len(rows) > 1)
            errors = [row.error for row in rows if row.error is not None]
            table.append(
                [place, cls.__name__, status, f"{max(errors):.0e}" if errors else "", reason]
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        counts = Counter(row.status for row in self.rows)
        total = ", ".join(f"{n} {status}" for status, n in counts.items()) or "No norms found"
        verdict = "ok" if self.ok else "NOT OK: a replacement differs from its original"
        return "\n".join([*lines, f"{total}; {verdict}."])
