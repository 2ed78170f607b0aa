"""Equinox's norms that keep no state.

Each sees one example, and `vmap` joins the examples into one call of a kernel. Equinox's own code
takes what is left: integers, complex numbers, and a wrong shape, for which it has the error.
"""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from jaxnorm._functional.group import group_norm
from jaxnorm._functional.layer import layer_norm, rms_norm


def is_served(layer: Any, x: Any, shape: tuple[int, ...]) -> bool:
    """Whether all is real, and the parameters broadcast to `shape` without making it larger."""
    parameters = [p for p in (layer.weight, layer.bias) if p is not None]
    fits = all(_broadcasts(jnp.shape(p), shape) and jnp.isrealobj(p) for p in parameters)
    return fits and jnp.issubdtype(x.dtype, jnp.floating)


def has_channels(layer: Any, x: Any) -> bool:
    """`is_served`, for a layer that maps its parameters over the channels."""
    is_flat = all(p is None or jnp.shape(p) == x.shape[:1] for p in (layer.weight, layer.bias))
    return is_flat and is_served(layer, x, x.shape[:1])


def _broadcasts(given: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    sizes = zip(given[::-1], shape[::-1], strict=False)
    return len(given) <= len(shape) and all(size in (1, n) for size, n in sizes)


class _NoState:
    """Stands for a `state` that was not passed. Equinox hands back any other, even `None`."""


def _with_state(y: Array, state: Any) -> Any:
    return y if state is _NoState else (y, state)


def _over_all_axes(function: Any, layer: Any, x: Array) -> Array:
    scale, bias = layer.weight if layer.use_weight else None, layer.bias if layer.use_bias else None
    scale, bias = (p if p is None else jnp.broadcast_to(p, x.shape) for p in (scale, bias))
    return function(x, scale, bias=bias, axis=range(x.ndim), epsilon=layer.eps)


class LayerNorm(eqx.nn.LayerNorm):
    """`equinox.nn.LayerNorm`, with its arguments and fields, computed by `jaxnorm.layer_norm`.

    Example:
        ```python
        import jax, jax.numpy as jnp
        from jaxnorm.equinox import LayerNorm

        y = jax.vmap(LayerNorm(2))(jnp.array([[1.0, 3.0]]))
        assert jnp.allclose(y, jnp.array([[-1.0, 1.0]]), atol=1e-4)
        ```
    """

    def __call__(self, x: Array, state: Any = _NoState, *, key: Array | None = None) -> Any:
        """Normalizes one example. A `state` is handed back beside it, and `key` is ignored."""
        if not (x.ndim and x.shape == self.shape and is_served(self, x, x.shape)):
            return _with_state(super().__call__(x), state)
        return _with_state(_over_all_axes(layer_norm, self, x), state)


class RMSNorm(eqx.nn.RMSNorm):
    """`equinox.nn.RMSNorm`, with its arguments and fields, computed by `jaxnorm.rms_norm`."""

    def __call__(self, x: Array, state: Any = _NoState, *, key: Array | None = None) -> Any:
        """Normalizes one example. A `state` is handed back beside it, and `key` is ignored."""
        if not (x.ndim and x.shape == self.shape and is_served(self, x, x.shape)):
            return _with_state(super().__call__(x), state)
        return _with_state(_over_all_axes(rms_norm, self, x), state)


class GroupNorm(eqx.nn.GroupNorm):
    """`equinox.nn.GroupNorm`, with its arguments and fields, computed by `jaxnorm.group_norm`."""

    def __call__(self, x: Array, state: Any = _NoState, *, key: Array | None = None) -> Any:
        """Normalizes one example, channels first. A `state` is handed back beside it."""
        if not has_channels(self, x):
            return _with_state(super().__call__(x), state)
        scale, bias = (self.weight, self.bias) if self.channelwise_affine else (None, None)
        axes: Any = {"axis": 0, "reduction_axes": range(x.ndim)}
        y = group_norm(x, scale, bias, num_groups=self.groups, epsilon=self.eps, **axes)
        return _with_state(y, state)
