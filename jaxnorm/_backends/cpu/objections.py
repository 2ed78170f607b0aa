"""Where XLA is faster than a kernel. The limits were measured in whole steps and in scans."""

from jaxnorm._backends.cpu.views import SHORTEST_RUN, View, lrn_sizes
from jaxnorm._backends.operations import Call
from jaxnorm._backends.spec import WindowSpec

# A call costs a microsecond or two, and stops XLA from compiling a small loop as one function.
_FEWEST_VALUES = {"rows": 512, "columns": 4096, "channels": 4096, "lrn": 1024}
_SHORTEST_LRN_RUN = 16
_TOO_SMALL = "XLA is faster on so few values"


def _to_short_runs(run: int, shortest: int) -> str | None:
    return f"XLA is faster on runs of only {run} values" if run < shortest else None


def to_norm(call: Call, view: View) -> str | None:
    if call.x.size < _FEWEST_VALUES[view.kernel]:
        return _TOO_SMALL
    if view.kernel != "channels":
        return _to_short_runs(view.sizes[-1], SHORTEST_RUN)
    _, _, before, groups, width, after = view.sizes
    if before * after <= 2:
        return "XLA is faster with only one or two values a channel"
    if "mask" in call.operands:
        return _to_short_runs(groups * width if after == 1 else after, SHORTEST_RUN)
    return None


def to_lrn(call: Call) -> str | None:
    assert isinstance(call.spec, WindowSpec)
    _, channels, inner = lrn_sizes(call.spec, call.x.shape)
    if call.x.size < _FEWEST_VALUES["lrn"]:
        return _TOO_SMALL
    return _to_short_runs(channels if inner == 1 else inner, _SHORTEST_LRN_RUN)
