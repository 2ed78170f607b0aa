"""Local response normalization."""

import math
from collections.abc import Sequence
from functools import partial

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import WindowSpec
from jaxnorm._core.checks import Checker
from jaxnorm._core.explain import mark
from jaxnorm._core.meshes import on_each_shard, sharded_like, splits_only
from jaxnorm._core.options import AxesLike, check_constant, check_integer
from jaxnorm._core.passes import WindowPlan, normalize_locally
from jaxnorm._core.routing import current_route

_compute = jax.jit(normalize_locally, static_argnums=0, inline=True)


@partial(jax.jit, static_argnums=0, inline=True)
def _compute_by_shard(plan: WindowPlan, x: Array) -> Array:
    return on_each_shard(x, partial(normalize_locally, plan), x)


def local_response_norm(
    x: ArrayLike,
    *,
    size: int | Sequence[int] = 5,
    k: float = 2.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    axis: AxesLike = -1,
) -> Array:
    """Local response normalization (Krizhevsky et al. 2012).

    `y[i] = x[i] * (k + alpha * sum(x[j] ** 2 for j in window(i))) ** -beta`. The window is cut
    at the edges, and `alpha` is not divided by its size.

    Args:
        x: A floating-point array of any rank.
        size: An int reaches `size // 2` channels to each side, so 4 acts as 5. A pair
            `(before, after)` gives the reach to each side exactly.
        k: The offset, at least 0.
        alpha: The weight of the squares, at least 0.
        beta: The exponent.
        axis: The channel axis.

    Returns:
        An array of the shape and dtype of `x`.
    """
    check = Checker("local_response_norm", x)
    x, layer = check.x, check.layer
    channel = check.single_axis("axis", axis)
    if not isinstance(size, Sequence):
        reach = [check_integer(layer, "the window size", size, low=1) // 2] * 2
    elif len(size) == 2:
        reach = [check_integer(layer, f"a side of the window size={size}", n, low=0) for n in size]
    else:
        raise check.error(f"size is {size}, but must be an int or a pair (before, after).")
    if isinstance(x.shape[channel], int):
        reach = [min(n, max(x.shape[channel] - 1, 0)) for n in reach]
    spec = WindowSpec(
        axis=channel,
        before=reach[0],
        after=reach[1],
        k=check_constant(layer, "k", k),
        alpha=check_constant(layer, "alpha", alpha),
        beta=check_constant(layer, "beta", beta, low=-math.inf),
    )
    plan = WindowPlan(current_route(layer), spec)
    x = mark(x, plan.route)
    with jax.named_scope(layer):
        if plan.route.wants_kernels and splits_only(x, set(range(x.ndim)) - {channel}):
            return _compute_by_shard(plan, x)
        return sharded_like(x, partial(_compute, plan), x)
