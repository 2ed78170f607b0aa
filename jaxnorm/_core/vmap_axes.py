"""Statistics that span a named axis of `vmap`.

Within a `vmap` a layer sees one example. This primitive waits until the `vmap` of that name reaches
it, and then makes the mapped axis one more reduced axis of an ordinary call, which a kernel can
serve. A derivative that is taken first, within the `vmap`, is JAX's own of the formulas.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxnorm._backends.operations import LIKE_Y
from jaxnorm._backends.spec import Arrays
from jaxnorm._core.derivatives import jvp_of
from jaxnorm._core.meshes import vary_together
from jaxnorm._core.plan import Plan

Resume = Callable[[Plan, Arrays], Arrays]

_LARGE = {"x", *LIKE_Y}
_STATISTICS = ("size", "mean", "var")
_RESULTS = ("y", *_STATISTICS)


def wait_for_vmap(plan: Plan, inputs: Arrays, resume: Resume) -> Arrays:
    """A plan's outputs. `resume` computes them once no name of a `vmap` is left in the plan."""
    arrays = vary_together(list(inputs.values()))
    results = _waiting_p.bind(*arrays, plan=plan, names=tuple(inputs), resume=resume)
    return dict(zip(_RESULTS, results, strict=True))


def _formulas(*arrays: Array, plan: Plan, names: tuple[str, ...], resume: Resume) -> list[Array]:
    outputs = plan.formulas(dict(zip(names, arrays, strict=True)))
    return [outputs[name] for name in _RESULTS]


def _result_types(*types: Any, **params: Any) -> list[Any]:
    return jax.make_jaxpr(partial(_formulas, **params))(*types).out_avals


def _batch(mapped: Any, arrays: Sequence[Array], axes: Sequence[Any], **params: Any) -> Any:
    plan, names, resume = params["plan"], params["names"], params["resume"]
    is_ours = mapped.name in plan.sync.axis_name
    differing = {name for name, axis in zip(names, axes, strict=True) if axis is not None}
    if not differing and not is_ours:
        return _waiting_p.bind(*arrays, **params), [None] * len(_RESULTS)
    out_axes = [0 if differing else None, *[None if is_ours else 0] * len(_STATISTICS)]
    rank = arrays[names.index("x")].ndim + ("x" not in differing)

    def stack(name: str, array: Array, axis: int | None) -> Array:
        if axis is None and name not in _LARGE:
            return array[None] if array.ndim else array
        array = batching.bdim_at_front(array, axis, mapped.size, mapped.explicit_mesh_axis)
        return jax.lax.expand_dims(array, range(array.ndim, rank))  # for renorm's limits

    inputs = {name: stack(name, a, axis) for name, a, axis in zip(names, arrays, axes, strict=True)}
    spec = plan.spec.mapped(shared=is_ours and differing <= {*_LARGE, "mask"})
    if not is_ours:
        return list(wait_for_vmap(replace(plan, spec=spec), inputs, resume).values()), out_axes
    spec = replace(spec, reduced=(0, *spec.reduced))
    plan = replace(plan, spec=spec, sync=plan.sync.without(mapped.name))
    outputs = resume(plan, inputs)
    outputs["size"] = plan.size(inputs, outputs)
    results = zip(_RESULTS, out_axes, strict=True)
    return [outputs[name][0] if axis is None else outputs[name] for name, axis in results], out_axes


_waiting_p = Primitive("jaxnorm_across_vmap")
_waiting_p.multiple_results = True
_waiting_p.def_abstract_eval(_result_types)
ad.primitive_jvps[_waiting_p] = partial(jvp_of, _formulas)
batching.fancy_primitive_batchers[_waiting_p] = _batch
