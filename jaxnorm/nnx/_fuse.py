"""`fuse` and `audit`, for functions of NNX modules."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from flax import nnx

from jaxnorm._core.trees import with_its_object
from jaxnorm._fuse import functions
from jaxnorm._fuse.report import Audit

P = ParamSpec("P")
R = TypeVar("R")

_TAG = "jaxnorm.nnx.fuse"


def _pure(fn: Any) -> Callable[[Any], Any]:
    """From the state of a call to that of its result, and of its modules afterwards."""

    def pure(state: Any) -> Any:
        call = nnx.from_tree(state, ctxtag=_TAG, is_inner=True)
        fn, args, kwargs = call
        modules = [leaf for leaf in jax.tree.leaves(call, _is_node) if _is_node(leaf)]
        return nnx.to_tree((modules, fn(*args, **kwargs)), ctxtag=_TAG)

    pure.__name__ = getattr(fn, "__name__", type(fn).__name__)
    return pure


def _is_node(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def fuse(fn: Callable[P, R]) -> Callable[P, R]:
    """`jaxnorm.fuse` for a function that takes NNX modules. Their updates survive.

    Args:
        fn: A function, a model or one of a model's methods.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm.nnx
        from flax import nnx


        @jaxnorm.nnx.fuse
        def loss(model, x):
            return jnp.sin(model(x)).sum()


        model = nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0))
        grads = nnx.jit(nnx.grad(loss))(model, jnp.array([[1.0], [3.0]]))
        assert jnp.allclose(model.mean[...], 0.2)
        ```
    """
    functions.check_callable("fuse", fn)

    @functools.wraps(fn, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        with nnx.update_context(_TAG):
            state = nnx.to_tree((with_its_object(fn), args, kwargs), ctxtag=_TAG)
            state = functions.fuse(_pure(fn))(state)
            return nnx.from_tree(state, ctxtag=_TAG, is_inner=False)[1]

    return fused


def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Audit:
    """`jaxnorm.audit` for a function of NNX modules, a model or one of a model's methods.

    No state changes, and a model from `nnx.eval_shape` will do.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm.nnx
        from flax import nnx

        model = nnx.eval_shape(lambda: nnx.LayerNorm(64, rngs=nnx.Rngs(0)))
        assert jaxnorm.nnx.audit(model, jnp.ones((8, 64))).rows[0].layer == "layer_norm"
        ```
    """
    functions.check_callable("audit", fn)
    with nnx.update_context(_TAG):
        state = nnx.to_tree((with_its_object(fn), args, kwargs), ctxtag=_TAG)
        return functions.audit(_pure(fn), state)
