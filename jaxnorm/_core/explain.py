"""`explain`: finds the layers in a traced program, and the backends that lowering gave them."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params, primitives

from jaxnorm._backends.operations import FORWARD, LRN_FORWARD, MOMENTS
from jaxnorm._core import routing
from jaxnorm._core.primitive import call_key, operation_p
from jaxnorm._core.routing import BackendChoice
from jaxnorm._core.trees import split_arrays, with_its_object

_FIRST = (FORWARD, MOMENTS, LRN_FORWARD)  # the operations that a layer starts with


def _equations(jaxpr: Any) -> Iterator[Any]:
    """In the order of the program, less what `jax.checkpoint` repeats."""
    for equation in jaxpr.eqns:
        yield equation
        if not (equation.primitive is primitives.remat_p and equation.params["differentiated"]):
            for inner in jaxprs_in_params(equation.params):
                yield from _equations(inner)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[BackendChoice]:
    """The public `explain`, for a function. It traces and lowers the call as `jax.jit` would."""
    arrays, rebuild = split_arrays((with_its_object(function), args, kwargs))

    def call(arrays: list[Any]) -> Any:
        function, args, kwargs = rebuild(arrays)
        results = jax.tree.leaves(function(*args, **kwargs))
        return [result for result in results if isinstance(result, jax.Array)]

    lowered: dict[Any, Any] = {}
    token = routing.choices.set(lowered)
    try:
        with routing.explaining(True):
            traced = jax.jit(call).trace(arrays)
            traced.lower()
    finally:
        routing.choices.reset(token)
    return _choices(traced.jaxpr, lowered)


def _choices(jaxpr: Any, lowered: dict[Any, Any]) -> list[BackendChoice]:
    """Each mark, with the choice for the operation that follows it."""
    choices = []
    for equation in _equations(jaxpr):
        if equation.primitive is routing.mark_p:
            choices.append(equation.params["choice"])
        elif equation.primitive is operation_p and equation.params["op"] in _FIRST and choices:
            made = lowered.get(call_key([v.aval for v in equation.invars], equation.params))
            backend, reason = made[:2] if made else ("xla", "its result is never used")
            choices[-1] = choices[-1]._replace(backend=backend, reason=reason)
    return choices
