"""Lets the tests run the kernels on a CPU, under Pallas's `force_gpu_interpret_mode`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir


def interpreting() -> bool:
    """Whether Pallas's `force_gpu_interpret_mode` is on. JAX has no public way to ask."""
    switch = getattr(jax._src.config, "pallas_tpu_interpret_mode_context_manager", None)
    return type(getattr(switch, "value", None)).__name__ == "InterpretGPUParams"


def without_effects(function: Callable[[Any], Any], operands: Any) -> Any:
    """`function(operands)`, for a function that holds an interpreted kernel.

    The interpreter orders its steps with a token from the caller. But kernels are chosen while a
    program is lowered, too late to ask for one, so this call starts a token of its own. Being
    a branch of a conditional keeps its steps apart from those of the kernels that feed it or that
    it feeds. Independent kernels in one program may still collide in the interpreter's state.
    """
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(operands)
    flat = lax.cond(
        lax.optimization_barrier(True),
        lambda: _primitive.bind(*jax.tree.leaves(operands), jaxpr=jaxpr),
        lambda: [jnp.zeros(result.shape, result.dtype) for result in jaxpr.out_avals],
    )
    return jax.tree.unflatten(jax.tree.structure(results), flat)


def _lower(context: mlir.LoweringRuleContext, *operands: Any, jaxpr: Any) -> Any:
    tokens = mlir.TokenSet({effect: stablehlo.create_token() for effect in jaxpr.effects})
    rule = mlir.lower_fun(jaxpr_as_fun(jaxpr), multiple_results=True)
    return rule(context.replace(tokens_in=tokens), *operands)


_primitive = Primitive("jaxnorm_interpret")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_primitive, _lower)
