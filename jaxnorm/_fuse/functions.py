"""`fuse` and `audit`, for functions of arrays."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxnorm._fuse import equations
from jaxnorm._fuse.arguments import TracedCall
from jaxnorm._fuse.matching import DIFFERENTIATED
from jaxnorm._fuse.patch import Patch
from jaxnorm._fuse.report import Audit, rows
from jaxnorm._fuse.splicing import splice
from jaxnorm._fuse.survey import Survey, survey

P = ParamSpec("P")
R = TypeVar("R")


def check_callable(name: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"{name}: fn is {fn!r:.80}, but must be a function, such as a loss.")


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
        call = TracedCall(fn, args, kwargs)
        found = survey(call.jaxpr)
        if not found.count(Patch):
            _warn(fn, found)
        spliced = splice(call.jaxpr, found)
        return call.finish(jax.core.eval_jaxpr(spliced.jaxpr, spliced.consts, *call.arrays))

    return fused


def _warn(fn: Any, surveyed: Survey) -> None:
    found = list(rows(surveyed))
    if any(row.status == "fused" for row in found):
        return
    cause = (
        "Nothing in it divides an array by statistics that it takes from that array. Batch norm in "
        "evaluation does not, and needs no fusing. Complex arrays are not read."
    )
    if found:
        first = found[0]
        cause = f"The norm at {first.file}:{first.line} is kept, as {first.reason}. See audit."
    elif any(equations.went_through(equation, "jvp") for equation in surveyed.equations):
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
    return Audit(tuple(rows(survey(TracedCall(fn, args, kwargs).jaxpr))))
