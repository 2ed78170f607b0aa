"""The divisors `max(deviation, epsilon)` and `deviation + epsilon`, and what they change.

Branches are selected rather than multiplied by 0. At a variance of 0 the other one's derivatives
are infinite.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._backends.spec import Spec
from jaxnorm._backends.xla.values import nan_where, unless_flushed


def _deviation(var: Array) -> Array:
    """The square root, with a slope of 0 at 0."""
    return jnp.where(var == 0, 0, jnp.sqrt(jnp.where(var == 0, 1, var)))


def inverse_divisor(spec: Spec, var: Array) -> Array:
    """`inverse_deviation` under the rules "max" and "outside"."""
    deviation = _deviation(var)
    if spec.epsilon_rule == "max":
        divisor = jnp.where(deviation <= spec.epsilon, spec.epsilon, deviation)
    else:
        divisor = deviation + spec.epsilon
    square = unless_flushed(lax.stop_gradient(divisor) ** 2, 0.0)
    return nan_where((square == 0) | jnp.isinf(square), 1 / divisor)


def through_divisor(spec: Spec, mean_gh: Array, var: Array) -> Array:
    """`mean(g * h)`, times the slope of the squared divisor in the variance."""
    if spec.epsilon_rule == "inside":
        return mean_gh
    deviation = _deviation(var)
    if spec.epsilon_rule == "max":
        return jnp.where(deviation > spec.epsilon, mean_gh, 0)
    return jnp.where(var == 0, 0, mean_gh * (1 + spec.epsilon / jnp.where(var == 0, 1, deviation)))


def rescaled(spec: Spec, factor: Any) -> Any:
    """The epsilon under which `x * factor` normalizes as `x` did."""
    epsilon = spec.epsilon * factor
    return epsilon * factor if spec.epsilon_rule == "inside" else epsilon
