"""The benchmarked layers and shapes, and each library's way to compute them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxnorm

# (x, scale, bias, running statistics) -> (y, new running statistics)
Layer = Callable[[Array, Array, Array, jaxnorm.RunningStats], tuple[Array, Any]]

GROUPS = 32
RMAX, DMAX = 3.0, 5.0


class Case(NamedTuple):
    layer: str
    shape: tuple[int, ...]
    axis: int = -1

    def __str__(self) -> str:
        return f"{self.layer} {self.shape}{' NCHW' if self.axis == 1 else ''}"


ROWS = [(512, 768), (4096, 768), (1024, 4096), (16384, 128)]
STANDARD = [
    *(Case(layer, shape) for layer in ("layer", "rms") for shape in ROWS),
    Case("batch", (256, 2048)),
    Case("batch", (32, 56, 56, 64)),
    Case("batch", (32, 14, 14, 256)),
    Case("batch", (32, 64, 56, 56), 1),
    Case("batch", (32, 256, 14, 14), 1),
    Case("renorm", (32, 14, 14, 256)),
    Case("group", (8, 32, 32, 320)),
    Case("group", (8, 320, 32, 32), 1),
    Case("instance", (8, 64, 64, 64)),
    Case("lrn", (32, 27, 27, 96)),
    Case("lrn", (32, 96, 27, 27), 1),
    Case("vmap of layer", (4096, 768)),
    *(Case(f"l2 {rule}", (4096, 768)) for rule in ("inside", "max", "outside")),
]
AWKWARD = [
    *(
        Case("layer", s)
        for s in [(4, 64), (64, 256), (65536, 8), (30011, 33), (997, 1009), (8, 262144)]
    ),
    Case("layer", (16, 96, 56, 56), 1),
    *(Case("batch", s) for s in [(32, 64), (8, 8, 8, 16), (32, 128, 128, 3), (31, 29, 29, 37)]),
    *(Case("batch", s, 1) for s in [(32, 3, 128, 128), (32, 512, 7, 7), (256, 256, 2, 2)]),
    *(Case("group", s) for s in [(2048, 512), (64, 4, 4, 512), (1, 128, 128, 128)]),
    Case("instance", (32, 256, 7, 7), 1),
    *(Case("lrn", s) for s in [(8, 8, 8, 16), (32, 64, 64, 3)]),
    Case("lrn", (256, 256, 2, 2), 1),
]


def by_row(layer: Layer) -> Layer:
    """As Equinox models are written: for one example, and mapped with shared parameters."""
    return jax.vmap(layer, (0, None, None, None), (0, None))


def ours(case: Case) -> Layer:
    if case.layer == "vmap of layer":
        return by_row(ours(case._replace(layer="layer")))

    def layer(x: Array, scale: Array, bias: Array, stats: jaxnorm.RunningStats) -> Any:
        if case.layer == "batch":
            return jaxnorm.batch_norm(x, scale, bias, stats, training=True, axis=case.axis)
        if case.layer == "renorm":
            return jaxnorm.batch_renorm(
                x, scale, bias, stats, training=True, axis=case.axis, rmax=RMAX, dmax=DMAX
            )
        if case.layer.startswith("l2"):
            return jaxnorm.l2_normalize(x, axis=case.axis, epsilon_rule=case.layer[3:]), None
        function = {
            "layer": partial(jaxnorm.layer_norm, x, scale, bias),
            "rms": partial(jaxnorm.rms_norm, x, scale),
            "group": partial(jaxnorm.group_norm, x, scale, bias, num_groups=GROUPS),
            "instance": partial(jaxnorm.instance_norm, x, scale, bias),
            "lrn": partial(jaxnorm.local_response_norm, x),
        }[case.layer]
        return function(axis=case.axis), None

    return layer


def _plain_renorm(x: Array, scale: Array, bias: Array, stats: jaxnorm.RunningStats) -> Any:
    wide, axes = x.astype(jnp.float32), tuple(range(x.ndim - 1))
    mean = wide.mean(axes)
    var = (wide * wide).mean(axes) - mean * mean
    batch, running = jnp.sqrt(var + 1e-5), jnp.sqrt(stats.var + 1e-5)
    r = lax.stop_gradient(jnp.clip(batch / running, 1 / RMAX, RMAX))
    d = lax.stop_gradient(jnp.clip((mean - stats.mean) / running, -DMAX, DMAX))
    y = (wide - mean) * (scale * r / batch) + (scale * d + bias)
    return y.astype(x.dtype), (0.99 * stats.mean + 0.01 * mean, 0.99 * stats.var + 0.01 * var)


def _plain_lrn(x: Array, axis: int) -> Array:
    wide, window = x.astype(jnp.float32), [1] * x.ndim
    window[axis] = 5
    squares = lax.reduce_window(wide * wide, 0.0, lax.add, window, [1] * x.ndim, "SAME")
    return (wide * (2.0 + 1e-4 * squares) ** -0.75).astype(x.dtype)


def _plain_l2(x: Array, axis: int, rule: str) -> Array:
    wide = x.astype(jnp.float32)
    squares = jnp.sum(wide * wide, axis, keepdims=True)
    if rule == "inside":
        return (wide * lax.rsqrt(squares + 1e-12)).astype(x.dtype)
    length = jnp.sqrt(squares)
    divisor = jnp.maximum(length, 1e-12) if rule == "max" else length + 1e-12
    return (wide / divisor).astype(x.dtype)


def flax(case: Case) -> Layer:
    """Flax's layer with its defaults, or plain jax.numpy where Flax has none."""
    if case.layer == "vmap of layer":
        return by_row(flax(case._replace(layer="layer")))

    def layer(x: Array, scale: Array, bias: Array, stats: jaxnorm.RunningStats) -> Any:
        axis, variables = case.axis, {"params": {"scale": scale, "bias": bias}}
        if case.layer == "renorm":
            return _plain_renorm(x, scale, bias, stats)
        if case.layer.startswith("l2"):
            return _plain_l2(x, axis, case.layer[3:]), None
        if case.layer == "lrn":
            return _plain_lrn(x, axis), None
        if case.layer == "batch":
            variables["batch_stats"] = {"mean": stats.mean, "var": stats.var}
            return nn.BatchNorm(False, axis, dtype=x.dtype).apply(
                variables, x, mutable="batch_stats"
            )
        if case.layer == "group":  # it takes channels last only
            y = nn.GroupNorm(GROUPS, dtype=x.dtype).apply(variables, jnp.moveaxis(x, axis, -1))
            return jnp.moveaxis(y, -1, axis), None
        module = {
            "layer": partial(nn.LayerNorm, reduction_axes=axis),
            "rms": partial(nn.RMSNorm, reduction_axes=axis),
            "instance": nn.InstanceNorm,
        }[case.layer]
        return module(feature_axes=axis, dtype=x.dtype).apply(variables, x), None

    return layer


def with_gradient(layer: Layer) -> Callable[..., Any]:
    def step(dy: Array, x: Array, scale: Array, bias: Array, stats: Any) -> Any:
        y, pull, stats = jax.vjp(lambda *args: layer(*args, stats), x, scale, bias, has_aux=True)
        y, dy = lax.optimization_barrier((y, dy))  # a network has no dy until y is done
        return y, stats, pull(dy)

    return step
