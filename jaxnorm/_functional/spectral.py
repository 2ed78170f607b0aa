"""Spectral normalization, by power iteration."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorm._backends.spec import EpsilonRule, Spec, working_dtype
from jaxnorm._backends.xla.normalize import inverse_deviation
from jaxnorm._backends.xla.values import magnitude, widen
from jaxnorm._core.checks import AxesLike, Checker, check_epsilon, check_integer
from jaxnorm._core.meshes import sharded_like, vary_together
from jaxnorm._functional.lengths import kernel_layout


class Spectral(NamedTuple):
    kernel: Array
    u: Array
    sigma: Array  # the estimate of the largest singular value


def normalize_spectrally(
    check: Checker, u: ArrayLike, axis: AxesLike, steps: int, epsilon: float, rule: EpsilonRule
) -> Spectral:
    """`rule` says how epsilon keeps the iteration's vectors from a division by zero."""
    layout = kernel_layout(check, axis)
    u = check.per_feature("u", check.floats("u", u), layout.features)
    steps = check_integer(check.layer, "steps", steps, low=0)
    epsilon = check_epsilon(check.layer, epsilon)
    wide = working_dtype(check.x.dtype, u.dtype)
    spec = Spec(layout.reduced, layout.features, epsilon, wide, center=False, epsilon_rule=rule)
    like = Spectral(check.x, u, jnp.zeros(()))
    with jax.named_scope(check.layer):
        return sharded_like(like, partial(_compute, spec, steps), check.x, u)


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def _compute(spec: Spec, steps: int, kernel: Array, start: Array) -> Spectral:
    order = (*spec.reduced, *spec.features)
    # Only directions matter. At a size near 1, no square leaves the range or comes near epsilon.
    wide, u = widen(kernel, spec.dtype), start.astype(spec.dtype)
    size = magnitude(wide)
    wide, u = wide / size, u / magnitude(u)
    matrix = wide.transpose(order)
    fixed, u = vary_together(lax.stop_gradient((matrix, u)))
    dot = partial(jnp.tensordot, precision=lax.Precision.HIGHEST)

    def unit(vector: Array) -> Array:
        return vector * inverse_deviation(spec, vector, jnp.sum(vector * vector))

    def partner(u: Array) -> Array:
        return unit(dot(fixed, u, u.ndim))

    def step(_: Any, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        v = partner(pair[0])
        return unit(dot(v, fixed, v.ndim)), v

    if steps == 0:
        u = unit(u)
        v = partner(u)
    else:
        u, v = step(0, (u, u))
        u, v = lax.fori_loop(1, steps, step, (u, v))
    sigma = jnp.sum(dot(v, matrix, v.ndim) * u)
    normalized = (wide / jnp.where(sigma == 0, 1, sigma)).astype(kernel.dtype)
    # A u of zeros or NaN would stay so, even once the kernel has become an ordinary one.
    kept = jnp.where(sigma > 0, u.astype(start.dtype), start) if steps else start
    return Spectral(normalized, lax.stop_gradient(kept), lax.stop_gradient(sigma * size))


def spectral_norm(
    kernel: ArrayLike, u: ArrayLike, *, axis: AxesLike = -1, steps: int = 1, epsilon: float = 1e-12
) -> tuple[Array, Array]:
    """Divides `kernel` by its largest singular value (Miyato et al., 2018).

    The kernel is read as a matrix, from all other axes to the output features. Power iteration
    estimates the value, and improves on it from call to call if `u` is fed back.

    Args:
        kernel: The weights.
        u: The estimate of the singular vector, of the output features' shape. Start with random
            values, not zeros. It carries no gradient.
        axis: The axis or axes of the output features.
        steps: How many steps of power iteration to take. 0 leaves `u` alone, for evaluation.
        epsilon: The least length that the iteration divides a vector by. It is relative to the
            kernel's largest value, so the result does not depend on the kernel's size.

    Returns:
        The normalized kernel and the next `u`, in the dtypes that they came in. A kernel of
        zeros stays zero. It leaves `u` as it was, and so does one that is not finite.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        kernel, u = jaxnorm.spectral_norm(jnp.diag(jnp.array([4.0, 1.0])), jnp.ones(2), steps=8)
        assert jnp.allclose(kernel, jnp.diag(jnp.array([1.0, 0.25])))
        ```
    """
    check = Checker("spectral_norm", kernel, "kernel")
    result = normalize_spectrally(check, u, axis, steps, epsilon, "max")
    return result.kernel, result.u
