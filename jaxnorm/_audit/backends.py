"""The backend that a fused norm would get on the default device, without lowering the program."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jaxnorm._audit.flow import all_equations
from jaxnorm._audit.norms import Suspect
from jaxnorm._backends.operations import Call
from jaxnorm._core import routing
from jaxnorm._core.primitive import operation_p
from jaxnorm._fuse import equations, splicing
from jaxnorm._fuse.equations import Equation
from jaxnorm._fuse.patch import Patch
from jaxnorm._fuse.survey import Around


def backend(norm: Suspect, is_sharded: bool) -> str | None:
    """`is_sharded` tells whether an argument lies on several devices."""
    if norm.row.status != "fused":
        return None
    return _inside(norm.around, partial(_backend, norm, is_sharded))


def _inside(around: Around, work: Callable[[], str]) -> str:
    if not around:
        return work()
    with splicing.as_requested_at(around[0]):
        return equations.within(around[0], partial(_inside, around[1:], work))


def _backend(norm: Suspect, is_sharded: bool) -> str:
    anchor = norm.site.anchor
    if isinstance(norm.site, Patch):
        steps = list(all_equations(splicing.traced_call(norm.site)))
    else:
        steps = [anchor, *(e for body in equations.bodies(anchor) for e in all_equations(body))]
    operation = next((step for step in steps if step.primitive is operation_p), None)
    if operation is None:
        with splicing.as_requested_at(anchor):
            return "autodiff" if routing.current_route("").requested == "autodiff" else "xla"
    params, types = operation.params, [atom.aval for atom in operation.invars]
    operands = dict(zip(params["operands"], types, strict=True))
    call = Call(params["op"], params["spec"], operands, params["results"])
    obstacle = "it is partitioned" if _is_partitioned(operation, is_sharded) else None
    program = routing.Program(_platform(), obstacle)
    return routing.choose(params["route"], call, program).backend


def _is_partitioned(operation: Equation, is_sharded: bool) -> bool:
    mesh: Any = equations.type_of(operation.invars[0]).sharding.mesh
    if mesh.empty:
        return is_sharded
    return any(n > 1 for name, n in mesh.shape.items() if name not in mesh.manual_axes)


def _platform() -> str:
    """By its name in lowering, which tells the makers of GPUs apart."""
    device = jax.devices()[0]
    return "cuda" if "NVIDIA" in device.device_kind or "cuda" in str(device) else device.platform
