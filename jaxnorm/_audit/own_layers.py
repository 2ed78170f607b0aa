"""Reads a call of one of jaxnorm's own layers, which is an operation or has a rule of its own."""

import re

from jaxnorm._audit.flow import all_equations
from jaxnorm._backends.spec import Spec
from jaxnorm._core.primitive import operation_p
from jaxnorm._fuse import equations
from jaxnorm._fuse.graph import Step, Value
from jaxnorm._fuse.packages import OURS


def operands(step: Step) -> dict[str, Value]:
    names = step.params.get("operands") or step.params.get("names")
    if names is None:  # the rule's function takes a dict of them
        paths = equations.opened(equations.bodies(step.equation)[0]).debug_info.arg_names
        names = [re.sub(r"inputs\['(\w+)'\]", r"\1", path) for path in paths]
    return dict(zip(names, step.operands, strict=True))


def output(step: Step) -> Value:
    """A rule returns a dict, in which `y` is sorted last."""
    return step.results[-1 if equations.bodies(step.equation) else 0]


def spec(step: Step) -> Spec | None:
    """`None` for local response norm, and where the backend has left no operation to read."""
    if "plan" in step.params:
        return step.params["plan"].spec
    inner = (e for body in equations.bodies(step.equation) for e in all_equations(body))
    specs = (e.params["spec"] for e in (step.equation, *inner) if e.primitive is operation_p)
    return next((spec for spec in specs if isinstance(spec, Spec)), None)


def is_whole_pass(step: Step) -> bool:
    """Any other call may share its statistics with other devices or examples."""
    return step.equation.primitive is operation_p


def is_stand_in(step: Step) -> bool:
    """Equinox's `mode="ema"` normalizes with an epsilon of 1, and its scale then undoes that."""
    files = (file for file, _ in equations.frames(step.equation))
    is_equinox = any(file.startswith(OURS + "equinox") for file in files)
    return is_equinox and (found := spec(step)) is not None and found.epsilon == 1
