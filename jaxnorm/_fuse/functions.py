"""Runs a traced call with its norms replaced, or says why there are none."""

import sys
import warnings
from typing import Any

import jax

from jaxnorm._fuse import equations
from jaxnorm._fuse.arguments import TracedCall
from jaxnorm._fuse.matching import DIFFERENTIATED
from jaxnorm._fuse.patch import Patch
from jaxnorm._fuse.report import rows
from jaxnorm._fuse.splicing import splice
from jaxnorm._fuse.survey import Nested, Survey, survey


def run_fused(call: TracedCall, name: str | None, is_model: bool = False) -> Any:
    """The call's result. If it has no norm to fuse, this warns of `name`, unless that is None."""
    found = survey(call.jaxpr)
    if name and not found.count(Patch) and (cause := _why_unchanged(found, is_model)):
        warn(f"fuse: {name} has no norm to fuse, so it runs as it is. {cause}")
    spliced = splice(call.jaxpr, found)
    return call.finish(jax.core.eval_jaxpr(spliced.jaxpr, spliced.consts, *call.arrays))


def warn(message: str) -> None:
    """Points at the code that called jaxnorm."""
    level = 1
    while sys._getframe(level).f_globals.get("__name__", "").startswith("jaxnorm."):
        level += 1
    warnings.warn(message, stacklevel=level + 1)


def _why_unchanged(surveyed: Survey, is_model: bool) -> str | None:
    """None if the user has nothing to mend."""
    found = list(rows(surveyed))
    if any(row.status == "fused" for row in found):
        return None
    if found:
        first = found[0]
        return f"The norm at {first.file}:{first.line} is kept, as {first.reason}. See audit."
    if any(equations.went_through(equation, "jvp") for equation in surveyed.equations):
        return f"If it has one, {DIFFERENTIATED}."
    if is_model and _has_stored_variance(surveyed):
        return None
    return (
        "Nothing in it divides an array by statistics that it takes from that array. Batch norm in "
        "evaluation does not, and needs no fusing. Complex arrays are not read."
    )


def _has_stored_variance(surveyed: Survey) -> bool:
    """A batch norm in evaluation shows only as the root of an array that comes from no sum."""
    from_sums: set[Any] = set()
    for equation in surveyed.equations:
        name, inputs = equations.name_of(equation), equations.variables(equation.invars)
        if name in ("reduce_sum", "dot_general") or not from_sums.isdisjoint(inputs):
            from_sums.update(equation.outvars)
        elif name in ("sqrt", "rsqrt") and getattr(equation.outvars[0].aval, "ndim", None):
            return True
    bodies = (body for site in surveyed.sites if isinstance(site, Nested) for body in site.surveys)
    return any(map(_has_stored_variance, bodies))
