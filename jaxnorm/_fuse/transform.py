"""`fuse` and `audit`, for functions of arrays."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxnorm._core.trees import split_arrays, with_its_object
from jaxnorm._fuse.matching import DIFFERENTIATED
from jaxnorm._fuse.program import Program
from jaxnorm._fuse.report import Audit, rows
from jaxnorm._fuse.rewriting import Rewritten

P = ParamSpec("P")
R = TypeVar("R")


def check_callable(name: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"{name}: fn is {fn!r:.80}, but must be a function, such as a loss.")


def _trace(fn: Any, args: Any, kwargs: Any) -> tuple[Any, list[Any], Callable[..., Any]]:
    """The jaxpr, its inputs, and a function from its outputs to the result."""
    arrays, with_arrays = split_arrays((args, kwargs))
    rebuilds = []

    @functools.wraps(fn, assigned=("__name__", "__qualname__"), updated=())
    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = with_arrays(arrays)
        variables = [v for v in jax.tree.leaves((args, kwargs), _is_variable) if _is_variable(v)]
        before = jax.tree.leaves(variables)
        results, rebuild = split_arrays(fn(*args, **kwargs))
        if any(a is not b for a, b in zip(before, jax.tree.leaves(variables), strict=False)):
            raise TypeError(
                "fuse: the function updates a variable of an NNX module, and that update would be "
                "lost. Use jaxnorm.nnx.fuse."
            )
        rebuilds.append(rebuild)
        return results

    del flat.__wrapped__  # its signature is not that of `fn`
    return jax.make_jaxpr(flat)(*arrays), arrays, rebuilds[0]


def _is_variable(node: Any) -> bool:
    return hasattr(type(node), "get_raw_value")


def fuse(fn: Callable[P, R]) -> Callable[P, R]:
    """Returns `fn` with each norm in it running on jaxnorm, whoever wrote it and however.

    It traces `fn`, proves by algebra which steps add up to a layer, RMS, batch, group, instance or
    L2 norm, and puts one call in their place. That call also applies the scale and the bias, an add
    before or after, and a ReLU or SiLU. The result is the same function up to rounding, with the
    same derivatives. Code that cannot be proved a norm stays as it is, and `audit` tells why.

    Put it inside `grad`, and put `jit` around both. If it finds no norm to fuse, it warns.

    Args:
        fn: A pure function, such as a loss or `model.apply`. The arrays among its arguments are
            traced. All else, such as `train=True`, passes through, and so for its results.

    Example:
        ```python
        import jax, jax.numpy as jnp, jaxnorm


        def loss(scale, x):
            y = x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * scale
            return jnp.sin(y).sum()


        grads = jax.jit(jax.grad(jaxnorm.fuse(loss)))(jnp.ones(64), jnp.ones((8, 64)))
        ```
    """
    check_callable("fuse", fn)

    @functools.wraps(fn, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        jaxpr, arrays, rebuild = _trace(fn, args, kwargs)
        body = Rewritten(Program(jaxpr, {}))
        if not body.has_norms:
            _warn(fn, body)
        results = (body.function if body.changes else jaxpr_as_fun(jaxpr))(*arrays)
        return rebuild([a if isinstance(a, jax.Array) else jnp.asarray(a) for a in results])

    return fused


def _warn(fn: Any, body: Rewritten) -> None:
    found = list(rows(body))
    if any(row.status == "fused" for row in found):
        return
    cause = (
        "Nothing in it divides an array by statistics that it takes from that array. Batch norm in "
        "evaluation does not, and needs no fusing. Complex arrays and symbolic shapes are not read."
    )
    if found:
        first = found[0]
        cause = f"The norm at {first.file}:{first.line} is kept, as {first.reason}. See audit."
    elif any(step.is_differentiated for step in body.program.steps):
        cause = f"If it has one, {DIFFERENTIATED}."
    name = getattr(fn, "__name__", type(fn).__name__)
    warnings.warn(f"fuse: {name} has no norm to fuse, so it runs as it is. {cause}", stacklevel=3)


def audit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Audit:
    """Tells what `fuse(fn)(*args, **kwargs)` would fuse, what it would keep, and why.

    It only traces, so `jax.ShapeDtypeStruct`s will do for the arrays.

    Example:
        ```python
        import jax, jaxnorm

        report = jaxnorm.audit(jax.nn.standardize, jax.ShapeDtypeStruct((8, 64), "float32"))
        assert str(report).endswith("1 of 1 fused")
        ```
    """
    check_callable("audit", fn)
    jaxpr, _, _ = _trace(_call, (with_its_object(fn), *args), kwargs)
    return Audit(tuple(rows(Rewritten(Program(jaxpr, {})))))


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)
