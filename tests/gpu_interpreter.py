"""Runs the GPU kernels on a CPU, in Pallas's interpreter."""

import contextlib
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir


@contextlib.contextmanager
def card_or_interpreter():
    """Within it, the "gpu" backend runs on any machine."""
    from jax.experimental.pallas import mosaic_gpu

    from jaxnorm._backends import gpu
    from jaxnorm._backends.gpu import kernels

    def interpreted(launch):
        return lambda *args: without_effects(partial(launch, *args[:-1]), args[-1])

    if jax.default_backend() == "gpu":
        yield
        return
    launches = {name: interpreted(getattr(kernels, name)) for name in ("forward", "backward")}
    with (
        mosaic_gpu.force_gpu_interpret_mode(),
        mock.patch.object(gpu, "missing_device", return_value=None),
        mock.patch.multiple(kernels, **launches),
    ):
        yield


def without_effects(function, operands):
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


def _lower(context, *operands, jaxpr):
    tokens = mlir.TokenSet({effect: stablehlo.create_token() for effect in jaxpr.effects})
    rule = mlir.lower_fun(jaxpr_as_fun(jaxpr), multiple_results=True)
    return rule(context.replace(tokens_in=tokens), *operands)


_primitive = Primitive("jaxnorm_interpret")
_primitive.multiple_results = True
_primitive.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_primitive, _lower)
