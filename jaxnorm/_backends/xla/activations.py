"""The activations, each with its gradient."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.spec import Activation, Spec


class Formulas(NamedTuple):
    forward: Callable[[Array], Array]  # z -> y
    differentiable: Callable[[Array], Array]  # the same, for JAX to differentiate
    backward: Callable[[Array, Array], Array]  # z, dy -> dz


def _relu(z: Array) -> Array:
    """Unlike that of `jax.nn.relu`, its derivative keeps NaN."""
    return jnp.where(z <= 0, 0, z * jax.lax.stop_gradient(jnp.where(z > 0, 1, z)))


def _relu_backward(z: Array, dy: Array) -> Array:
    return jnp.where(z > 0, dy, z * 0)  # keeps NaN


def _silu_backward(z: Array, dy: Array) -> Array:
    gate = jax.nn.sigmoid(z)
    return dy * (gate * (1 + z * (1 - gate)))


def _plain_relu_backward(z: Array, dy: Array) -> Array:
    return jnp.where(z > 0, dy, 0)


FORMULAS: dict[Activation | None, Formulas] = {
    None: Formulas(lambda z: z, lambda z: z, lambda z, dy: dy),
    "relu": Formulas(jax.nn.relu, _relu, _relu_backward),
    "silu": Formulas(jax.nn.silu, jax.nn.silu, _silu_backward),
}


def formulas_of(spec: Spec) -> Formulas:
    if spec.activation == "relu" and not spec.guards_neighbours:
        return Formulas(jax.nn.relu, jax.nn.relu, _plain_relu_backward)
    return FORMULAS[spec.activation]
