"""What `fuse` knows of JAX's equations: their primitives, their bodies and their contexts."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, no_effects

from jaxnorm._backends.operations import FORWARD
from jaxnorm._core.primitive import operation_p
from jaxnorm._fuse.packages import is_users

T = TypeVar("T")
Equation = JaxprEqn

# What a primitive is to us. Any other is "opaque".
_KINDS = {
    "view": "reshape squeeze transpose broadcast_in_dim tile",
    "mark": "sharding_constraint pvary copy jaxnorm_mark",
    # These change no value either, but ask for something that one call could not honour.
    "fence": "name CheckpointName optimization_barrier xla_metadata_value reshard mesh_cast "
    "device_put layout_constraint",
    "round": "convert_element_type reduce_precision",
    "power": "square integer_pow pow sqrt rsqrt",
    "sum": "reduce_sum psum psum_invariant",
    "stack": "stack concatenate",
    "part": "slice unstack split",
    "select": "select_n",
    "dot": "dot_general",
    "running": "cumsum reduce_window_sum",
    "size": "dim_as_value",
}
_KIND = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_KIND |= {name: name for name in ("add", "sub", "neg", "mul", "div", "max", "abs", "logistic")}
_KIND |= {name: name for name in ("min", "gt", "not", "stop_gradient")}

# The parameters that we read, or that only repeat what the result's type says.
_KNOWN_PARAMETERS = {
    *("shape", "new_sizes", "dimensions", "broadcast_dimensions", "permutation", "reps", "dim"),
    *("new_dtype", "weak_type", "exponent_bits", "mantissa_bits", "preferred_element_type", "y"),
    *("axes", "axis_index_groups", "axis", "dimension", "dimension_numbers", "sizes"),
    *("start_indices", "limit_indices", "strides", "sharding", "out_sharding"),
}

# Their operands are their one body's inputs.
_CALLS = ("jit", "closed_call", "remat2", "RematTraced", "shard_map")
SCANS = ("scan", "Scan3")
LOOPS_AND_BRANCHES = (*SCANS, "while", "cond")
WITH_OWN_JVP = ("custom_jvp_call", "CustomJVPTraced")
WITH_OWN_DERIVATIVE = (*WITH_OWN_JVP, "custom_vjp_call", "CustomVJPTraced")
_LONGEST_INLINED = 100  # equations


def _inner_primitive(equation: Equation) -> Any:
    """JAX's newer operations share one primitive, and are told apart by this object."""
    return equation.params.get("_prim")


def name_of(equation: Equation) -> str:
    inner = _inner_primitive(equation)
    return equation.primitive.name if inner is None else type(inner).__name__


def type_of(atom: Any) -> Any:
    return atom.aval


def is_plain(type_: Any) -> bool:
    """An array of real numbers or booleans that is not empty."""
    if not isinstance(type_, jax.core.ShapedArray) or not isinstance(type_.dtype, np.dtype):
        return False
    return type_.dtype.kind != "c" and 0 not in type_.shape


def kind_of(equation: Equation) -> str:
    kind = _KIND.get(name_of(equation), "opaque")
    if equation.primitive is operation_p and equation.params["op"] is FORWARD:
        kind = "norm"
    if kind == "dot":  # only an elementwise product or a sum of them, not a product of matrices
        (contracted, _), (batch, _) = equation.params["dimension_numbers"]
        if min(type_of(atom).ndim for atom in equation.invars) > len(contracted) + len(batch):
            return "opaque"
    atoms = (*equation.invars, *equation.outvars)
    return kind if kind != "opaque" and all(is_plain(atom.aval) for atom in atoms) else "opaque"


def special_option(equation: Equation) -> str | None:
    """The name of a parameter that is set and that we do not know, such as `accuracy`."""
    for name, value in equation.params.items():
        if name not in _KNOWN_PARAMETERS and value is not None and value is not False:
            return name
    return None


@cache
def precision(dtype: Any) -> tuple[int, int]:
    """The bits of exponent and of mantissa, or zeros for a dtype that is no float."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return 0, 0
    return jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant


def holds(wide: tuple[int, int], narrow: tuple[int, int]) -> bool:
    """Whether one precision has every value of another."""
    return wide[0] >= narrow[0] > 0 and wide[1] >= narrow[1]


def variables(atoms: Sequence[Any]) -> Iterator[Var]:
    return (atom for atom in atoms if not isinstance(atom, Literal))


def live_equations(equations: Sequence[Equation], results: Sequence[Any]) -> set[Equation]:
    """Those that have an effect, or that the results need."""
    needed, live = set(variables(results)), set()
    for equation in reversed(equations):
        # A sum's effect only names its axes.
        has_effects = equation.effects and _KIND.get(equation.primitive.name) != "sum"
        if has_effects or not needed.isdisjoint(equation.outvars):
            live.add(equation)
            needed.update(variables(equation.invars))
    return live


def bind(equation: Equation, arrays: Sequence[Any], **changes: Any) -> list[Any]:
    """The results for these operands, with some parameters changed."""
    primitive = equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params({**equation.params, **changes}))
    return list(results) if primitive.multiple_results else [results]


def scopes(equation: Equation) -> list[str]:
    """The names of the `named_scope`s around it, outermost first."""
    stack = equation.source_info.name_stack.stack
    return [entry.name for entry in stack if type(entry).__name__ == "Scope"]


def went_through(equation: Equation, transform: str) -> bool:
    """Whether a "jvp" or a "transpose" within the program made it. `grad` does both."""
    stack = equation.source_info.name_stack.stack
    return any(type(entry).__name__ == "Transform" and entry.name == transform for entry in stack)


def frames(equation: Equation) -> list[tuple[str, int]]:
    """The files and lines that made it, innermost first."""
    traceback = equation.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def opened(jaxpr: Any) -> Any:
    """A jaxpr, whether it came with its constants or not."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def bodies(equation: Equation) -> list[Any]:
    """The jaxprs among its parameters."""
    found = []
    for parameter in (_inner_primitive(equation) or equation).params.values():
        for value in parameter if type(parameter) is tuple else [parameter]:
            if isinstance(value, jax.stages.Traced):
                found.append(value.jaxpr)
            elif isinstance(value, Jaxpr | ClosedJaxpr):
                found.append(value)
    return found


def is_call(equation: Equation) -> bool:
    return name_of(equation) in _CALLS


def is_entered(equation: Equation) -> bool:
    """Whether its bodies may be replaced by others that compute the same."""
    is_known = name_of(equation) in (*_CALLS, *LOOPS_AND_BRANCHES)
    return is_known and not went_through(equation, "jvp")


def _replaced(value: Any, replacements: Mapping[Any, Any]) -> Any:
    if type(value) is tuple:
        return tuple(_replaced(part, replacements) for part in value)
    return replacements.get(value, value) if isinstance(value, Jaxpr | ClosedJaxpr) else value


def with_bodies(equation: Equation, replacements: Mapping[Any, Any]) -> Equation:
    inner = _inner_primitive(equation)
    old = (inner or equation).params
    params = {name: _replaced(value, replacements) for name, value in old.items()}
    if inner is None:
        return equation.replace(params=params)
    inner = copy.copy(inner)
    vars(inner).update(params, params=params)
    return equation.replace(params={**equation.params, "_prim": inner})


def with_equations(jaxpr: Any, equations: list[Equation]) -> Any:
    bare = opened(jaxpr)
    is_high = bare.is_high or any(opened(b).is_high for e in equations for b in bodies(e))
    changed = bare.replace(eqns=equations, is_high=is_high)
    return changed if bare is jaxpr else jaxpr.replace(jaxpr=changed)


def within(equation: Equation, work: Callable[[], T]) -> T:
    """Calls `work` with the mesh and the named axes that the equation's bodies were traced with."""
    with equation.ctx.manager:
        if name_of(equation) != "shard_map":
            return work()
        params, results = equation.params, []
        mapped = jax.shard_map(
            lambda: results.append(work()),
            mesh=params["mesh"],
            in_specs=(),
            out_specs=None,
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )
        jax.make_jaxpr(mapped)()
        return results.pop()


def may_donate(equation: Equation) -> bool:
    """Whether running it outside `jit` may delete an array."""
    params = equation.params
    if "donated_invars" in params:
        return any(params["donated_invars"])
    if any("DONATE" in str(choice) for choice in params.get("copy_semantics", ())):
        return True
    return any(may_donate(inner) for body in bodies(equation) for inner in opened(body).eqns)


def is_small_jit(equation: Equation) -> bool:
    """A jitted function such as `jnp.var`: short, of kinds that we know, and with no options."""
    if equation.primitive.name != "jit" or not equation.outvars:
        return False
    params, body = equation.params, equation.params["jaxpr"]
    if len(body.eqns) > _LONGEST_INLINED or body.consts or may_donate(equation):
        return False
    shardings = (*params["in_shardings"], *params["out_shardings"])
    options = (*params["in_layouts"], *params["out_layouts"], *params["compiler_options_kvs"])
    if any(isinstance(s, jax.sharding.Sharding) for s in shardings) or any(options):
        return False
    if equation.ctx.xla_metadata and any(inner.ctx != equation.ctx for inner in body.eqns):
        return False
    return all(kind_of(inner) != "opaque" or is_small_jit(inner) for inner in body.eqns)


def inlined(call: Equation) -> Iterator[Equation]:
    """The equations of a small `jit`, from the call's operands to its results."""
    body, outer = opened(call.params["jaxpr"]), call.source_info
    renamed: dict[Var, Any] = dict(zip(body.invars, call.invars, strict=True))
    for inner, result in zip(body.outvars, call.outvars, strict=True):
        if not isinstance(inner, Literal):
            renamed.setdefault(inner, result)

    def read(atom: Any) -> Any:
        return atom if isinstance(atom, Literal) else renamed[atom]

    for equation in body.eqns:
        source = equation.source_info if is_users(body.debug_info.func_filename) else outer
        names = outer.name_stack + equation.source_info.name_stack
        moved = equation.replace(
            invars=[read(atom) for atom in equation.invars],
            outvars=[renamed.setdefault(v, Var(v.aval)) for v in equation.outvars],
            source_info=source.replace(name_stack=names),
        )
        yield from inlined(moved) if moved.primitive.name == "jit" else [moved]
    for inner, result in zip(body.outvars, call.outvars, strict=True):
        if read(inner) is not result:  # an operand, a constant, or a result that stands twice
            yield call.replace([read(inner)], [result], lax.copy_p, {}, no_effects)
