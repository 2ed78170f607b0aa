"""Norms as people write them, and near misses. Each is a function of `x`, a weight and a bias."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from jax import lax

F32 = jnp.float32


def mean(x, axis=-1):
    return jnp.mean(x, axis, keepdims=True)


def rms(x, epsilon=1e-6):
    return x * lax.rsqrt(mean(x**2) + epsilon)


def flax_style(x, w, b):
    x32 = x.astype(F32)
    var = jnp.maximum(0.0, jnp.mean(x32**2, -1) - jnp.mean(x32, -1) ** 2)
    gain = lax.rsqrt(var[..., None] + 1e-6) * w[None, None]
    return (x32 * gain + (b - mean(x32) * gain)).astype(x.dtype)


NORMS = {
    "llama": lambda x, w, b: (
        w * (x / jnp.sqrt(mean(jnp.power(x.astype(F32), 2)) + 1e-5)).astype(x.dtype)
    ),
    "gemma": lambda x, w, b: rms(x) * (1 + w.astype(x.dtype)),
    "textbook": lambda x, w, b: (x - mean(x)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-12) * w + b,
    "flax style": flax_style,
    "by length": lambda x, w, b: (
        (x32 := x.astype(F32)) * (jnp.sum(x32 * x32, -1, keepdims=True) + 1e-3) ** -0.5 * 8**0.5 * w
    ),
    "two axes": lambda x, w, b: (h := x / jnp.sqrt(mean(jnp.square(x), (1, 2)) + 1e-6)) + h * w,
    "no epsilon": lambda x, w, b: (x - mean(x)) / x.std(-1, keepdims=True),
}


def printing(x, w, b):
    jax.debug.callback(lambda: None)
    return rms(x)


@jax.custom_jvp
def straight_through(x):
    return rms(x)


straight_through.defjvp(lambda primals, tangents: (rms(primals[0]), tangents[0]))

# Each with words of the reason.
NEAR_MISSES = {
    "clip": (lambda x, w, b: jnp.clip(rms(x), -100, 100) * w, "clips"),
    "floor": (lambda x, w, b: x * lax.rsqrt(jnp.maximum(mean(x**2), 1e-30)), "clips"),
    "relu": (lambda x, w, b: jnp.maximum(rms(x), 0), "clips"),
    "stopped": (lambda x, w, b: x * lax.rsqrt(lax.stop_gradient(mean(x**2)) + 1e-6), "stops"),
    "stopped weight": (lambda x, w, b: rms(x) * lax.stop_gradient(w), "stops"),
    "unbiased": (
        lambda x, w, b: (x - mean(x)) / jnp.sqrt(x.var(-1, ddof=1, keepdims=True) + 1e-6),
        "unbiased",
    ),
    "outside": (lambda x, w, b: x / (jnp.sqrt(mean(x**2)) + 1e-12) * w, "outside the root"),
    "uncentred": (lambda x, w, b: x / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6), "formula"),
    "weight inside": (lambda x, w, b: rms(x * w), "sums something other"),
    "residual": (lambda x, w, b: rms(x) + 1e-9 * x, "formula"),
    "sign lost": (lambda x, w, b: jnp.sqrt(x * x) * lax.rsqrt(mean(x**2) + 1e-6), "formula"),
    "wrong axis": (lambda x, w, b: x * lax.rsqrt(jnp.mean(x**2, 2)[:, None] + 1e-6), "axes"),
    "rounded": (lambda x, w, b: rms(x.astype(jnp.bfloat16).astype(F32)), "rounds"),
    "quantized": (lambda x, w, b: rms(x).astype(jnp.float8_e4m3fn).astype(F32), "float8"),
    "own derivative": (lambda x, w, b: straight_through(x), "derivative of its own"),
    "side effect": (printing, "side effect"),
}


class LinenNorm(nn.Module):
    formula: Callable

    @nn.compact
    def __call__(self, x):
        w, b = (self.param(n, nn.initializers.normal(1.0), x.shape[-1:]) for n in ("w", "b"))
        return self.formula(x, w, b)


class NnxNorm(nnx.Module):
    def __init__(self, formula, width=8):
        self.formula = formula
        self.w, self.b = (nnx.Param(jnp.cos(jnp.arange(width) + n)) for n in (1.0, 2.0))

    def __call__(self, x):
        return self.formula(x, self.w[...], self.b[...])
