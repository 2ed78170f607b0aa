"""A linear map with a transpose of its own, as a JAX primitive.

`jax.custom_vjp` has no forward mode, and a `jax.custom_jvp` gets the transpose that JAX derives.
With this primitive as its tangent, a layer has both: forward mode evaluates the map, and reverse
mode runs the given transpose.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir


@dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    """Both directions take the saved arrays first, and close over no array."""

    push: Callable[[list[Array], list[Array]], list[Array]]
    pull: Callable[[list[Array], list[Array | None]], list[Array]]  # None is a cotangent of zeros
    result_types: Sequence[Any]

    def __call__(self, saved: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        return _linear_p.bind(*saved, *tangents, linear=self, saved=len(saved))

    def __repr__(self) -> str:
        return "tangent"


def _evaluate(*arrays: Array, linear: LinearMap, saved: int) -> list[Array]:
    return linear.push(list(arrays[:saved]), list(arrays[saved:]))


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

    def function(moved: dict[int, Array]) -> list[Array]:
        return _evaluate(*(moved.get(i, primal) for i, primal in enumerate(primals)), **params)

    return jax.jvp(function, [{i: primals[i] for i in moving}], [moving])


def _transpose(cotangents: Sequence[Any], *arrays: Any, linear: LinearMap, saved: int) -> Any:
    given = [None if isinstance(ct, ad.Zero) else ct for ct in cotangents]
    grads = [None] * saved + [*linear.pull(list(arrays[:saved]), given)]
    return [g if ad.is_undefined_primal(a) else None for g, a in zip(grads, arrays, strict=True)]


def _batch(
    mapped: Any, arrays: Sequence[Array], axes: Sequence[Any], *, linear: LinearMap, saved: int
) -> Any:
    results = len(linear.result_types)
    if all(axis is None for axis in axes):
        return linear(arrays[:saved], arrays[saved:]), [None] * results
    tangents = [
        batching.bdim_at_front(array, axis, mapped.size, mapped.explicit_mesh_axis)
        for array, axis in zip(arrays[saved:], axes[saved:], strict=True)
    ]
    push = jax.vmap(linear.push, (list(axes[:saved]), 0), axis_size=mapped.size)
    pull = jax.vmap(linear.pull, (list(axes[:saved]), 0), axis_size=mapped.size)
    types = jax.make_jaxpr(push)(list(arrays[:saved]), tangents).out_avals
    return LinearMap(push, pull, types)(arrays[:saved], tangents), [0] * results


_linear_p = Primitive("jaxnorm_tangent")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(lambda *_, linear, saved: linear.result_types)
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
