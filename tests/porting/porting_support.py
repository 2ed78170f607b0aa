"""Runs ported options and variables through the function, the linen module and the NNX one."""

from functools import partial

import jax
import numpy as np
from flax import nnx

import jaxnorm
import jaxnorm.linen
import jaxnorm.nnx

MODULES = {
    "batch_norm": "BatchNorm",
    "batch_renorm": "BatchRenorm",
    "layer_norm": "LayerNorm",
    "rms_norm": "RMSNorm",
    "group_norm": "GroupNorm",
    "instance_norm": "InstanceNorm",
    "local_response_norm": "LocalResponseNorm",
}


def run_function(layer, options, variables, x, training=False):
    """`y` and the new `batch_stats`."""
    function = partial(getattr(jaxnorm, layer), **options)
    params = variables.get("params", {})
    if not layer.startswith("batch"):
        return jax.jit(function)(x, **params), {}
    stats = jaxnorm.RunningStats(**variables["batch_stats"], count=np.int32(0))
    step = jax.jit(partial(function, training=training))
    y, stats = step(x, params.get("scale"), params.get("bias"), stats)
    return y, {"mean": stats.mean, "var": stats.var}


def run_linen(layer, options, variables, x, training=False):
    """`y` and the new `batch_stats`."""
    mode = {"use_running_average": not training} if layer.startswith("batch") else {}
    module = getattr(jaxnorm.linen, MODULES[layer])(**options, **mode)
    y, updates = jax.jit(partial(module.apply, mutable="batch_stats"))(variables, x)
    return y, updates.get("batch_stats", {})


def build_nnx(layer, options, features):
    module = getattr(jaxnorm.nnx, MODULES[layer])
    if layer == "local_response_norm":
        return module(**options)
    return module(features, **options, rngs=nnx.Rngs(0))
