"""`explain`: finds the layers in a traced program, and the backends that lowering gave them.

While a call is explained, each layer leaves a mark in the jaxpr. Unlike a note taken in Python,
a mark is repeated wherever `jit` reuses a trace.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir
from jax.tree_util import Partial

from jaxnorm._backends.operations import FORWARD, LRN_FORWARD, MOMENTS
from jaxnorm._core import primitive
from jaxnorm._core.routing import BackendChoice, Route

# Part of jit's cache key, so that no ordinary trace has marks and no explained one lacks them.
_explaining = jax.make_user_context(False)

_mark_p = Primitive("jaxnorm_mark")
_mark_p.def_impl(lambda x, choice: x)
_mark_p.def_abstract_eval(lambda x, choice: x)
ad.defjvp(_mark_p, lambda tangent, x, choice: tangent)
batching.defvectorized(_mark_p)
mlir.register_lowering(_mark_p, lambda context, x, choice: [x])


def mark(x: Array, route: Route, reason: str = "requested") -> Array:
    """Starts a layer's call. `reason` says why its route wants no kernels, if it does not."""
    if not _explaining.value:
        return x
    choice = BackendChoice(route.layer, x.shape, route.requested, reason)
    if route.wants_kernels:  # this stands unless an operation follows
        choice = choice._replace(backend="xla", reason="JAX differentiates the XLA formulas here")
    return _mark_p.bind(x, choice=choice)


def _equations(jaxpr: Any) -> Iterator[Any]:
    """In the order of the program, less what `jax.checkpoint` repeats."""
    for equation in jaxpr.eqns:
        yield equation
        if not equation.params.get("differentiated"):
            for inner in jaxprs_in_params(equation.params):
                yield from _equations(inner)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[BackendChoice]:
    """Tells which backend each layer in `function(*args, **kwargs)` gets, and why.

    The call is traced and lowered as `jax.jit` would, but not run. Arrays and
    `jax.ShapeDtypeStruct`s among the arguments are traced, and everything else is static.

    Args:
        function: One of the layers, or anything that calls them, such as a training step. An NNX
            module or its method is called on a copy, so its state stays as it is.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        One choice for each call, in order. The body of a loop counts once.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        x = jnp.ones((512, 768))
        (choice,) = jaxnorm.explain(jaxnorm.layer_norm, x, mask=x > 0)
        assert choice.backend == "xla"
        ```
    """
    if inspect.ismethod(function):
        function = Partial(function.__func__, function.__self__)
    leaves, tree = jax.tree.flatten((function, args, kwargs))
    kinds = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, kinds)}

    def call(arrays: dict[int, Any]) -> Any:
        function, args, kwargs = jax.tree.unflatten(
            tree, (dict(enumerate(leaves)) | arrays).values()
        )
        results = jax.tree.leaves(function(*args, **kwargs))
        return [result for result in results if isinstance(result, jax.Array)]

    lowered: dict[Any, Any] = {}
    token = primitive.choices.set(lowered)
    try:
        with _explaining(True):
            traced = jax.jit(call).trace(arrays)
            traced.lower()
    finally:
        primitive.choices.reset(token)
    return _choices(traced.jaxpr, lowered)


def _choices(jaxpr: Any, lowered: dict[Any, Any]) -> list[BackendChoice]:
    """Each mark, with the choice for the operation that follows it."""
    choices = []
    for equation in _equations(jaxpr):
        if equation.primitive is _mark_p:
            choices.append(equation.params["choice"])
        elif equation.primitive is primitive.operation_p and choices:
            task = equation.params["task"]
            if task.op in (FORWARD, MOMENTS, LRN_FORWARD):
                made = lowered.get((task, *(operand.aval for operand in equation.invars)))
                backend, reason = made[:2] if made else ("xla", "its result is never used")
                choices[-1] = choices[-1]._replace(backend=backend, reason=reason)
    return choices
