"""Compiles a layer's forward and backward pass on one backend."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

import jaxnorm
from jaxnorm._check.cases import Layer


class NotServed(Exception):
    """The backend has no kernel for this call."""


def compile_step(layer: Layer, backend: str, arrays: list[Array]) -> Callable[..., list[Array]]:
    """A function from `dy` and the inputs to `y` and their gradients."""

    def step(dy: Array, *inputs: Array) -> list[Array]:
        y, pull = jax.vjp(layer, *inputs)
        y, dy = lax.optimization_barrier((y, dy))  # a network has no dy until y is done
        return [y, *pull(dy)]

    with jaxnorm.use_backend(backend, fallback=True):
        choices = jaxnorm.explain(layer, *arrays[1:]) if backend in ("cpu", "gpu") else None
        if choices is not None and backend not in [choice.backend for choice in choices]:
            raise NotServed
        return jax.jit(step).lower(*arrays).compile()


def first_line(error: Any) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"


class DeviceLost(Exception):
    """After a kernel's fault, a GPU fails every later call of this process."""


def check_device() -> None:
    try:
        jax.block_until_ready(jax.device_put(1.0) + 1)
    except Exception as error:  # a driver, which may raise anything
        raise DeviceLost(first_line(error)) from error
