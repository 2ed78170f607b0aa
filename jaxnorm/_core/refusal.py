"""An error that depends on an array's value, so that under `jit` it must wait for the run."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxnorm._core.primitive import is_alone_with_python


def refuse_if(is_wrong: Array, message: str) -> Array:
    """Raises `ValueError` if `is_wrong`, and returns that flag.

    An exported program cannot raise, and one device of several would leave the others waiting.
    So the caller must also turn the flag into NaN.
    """
    return _refusal_p.bind(lax.stop_gradient(is_wrong), message=message)


def _raise(is_wrong: Any, *, message: str) -> Any:
    if is_wrong.any():
        raise ValueError(message)
    return is_wrong


def _lower(context: mlir.LoweringRuleContext, is_wrong: Any, *, message: str) -> Any:
    if not is_alone_with_python(context):
        return [is_wrong]

    def call_back(flag: Array) -> Array:
        return jax.pure_callback(lambda flag: _raise(flag, message=message), flag, flag)

    def checked(flag: Array) -> Array:
        return lax.cond(jnp.any(flag), call_back, lambda flag: flag, flag)

    return mlir.lower_fun(checked, multiple_results=False)(context, is_wrong)


_refusal_p = Primitive("jaxnorm_refusal")
_refusal_p.def_impl(_raise)
_refusal_p.def_abstract_eval(lambda flag, message: flag)
batching.defvectorized(_refusal_p)
mlir.register_lowering(_refusal_p, _lower, cacheable=False)
