"""A user's classes, which the pickles in `saved/` name. Their results must never change."""

import jax.numpy as jnp
from flax import linen as nn
from flax import nnx


def gemma(x, weight):
    return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * (1 + weight)


class NnxGemma(nnx.Module):
    def __init__(self, width):
        self.weight = nnx.Param(jnp.cos(jnp.arange(width)))

    def __call__(self, x):
        return gemma(x, self.weight[...])


class NnxSubclass(nnx.BatchNorm):
    pass


class LinenGemma(nn.Module):
    @nn.compact
    def __call__(self, x):
        return gemma(x, self.param("weight", nn.initializers.normal(1.0), x.shape[-1:]))


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.LayerNorm()(jnp.tanh(LinenGemma()(x)))
