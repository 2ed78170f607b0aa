"""The calls that are checked and timed."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array

import jaxnorm
from jaxnorm._backends.spec import Shape
from jaxnorm._check import exact

Layer = Callable[..., Array]  # of x, and of a scale and a bias if it has parameters


class Case(NamedTuple):
    name: str
    shape: Shape
    layer: Layer
    exact: Callable[..., exact.Results]
    has_parameters: bool = True


def _training(function: Callable[..., Any], **options: Any) -> Layer:
    def layer(x: Array, scale: Array, bias: Array) -> Array:
        return function(x, scale, bias, jaxnorm.init_stats(len(scale)), training=True, **options)[0]

    return layer


def _evaluating(function: Callable[..., Any], **options: Any) -> Layer:
    """With the running statistics that one training step on the same input leaves."""

    def layer(x: Array, scale: Array, bias: Array) -> Array:
        call = partial(function, x, scale, bias, momentum=0.25, **options)
        _, stats = call(jaxnorm.init_stats(len(scale)), training=True)
        return call(stats, training=False)[0]

    return layer


def _rms_norm(x: Array, scale: Array, bias: Array) -> Array:
    return jaxnorm.rms_norm(x, scale, bias=bias)


def _with_residual(x: Array, scale: Array, bias: Array) -> Array:
    return jaxnorm.add_layer_norm(x / 2, x / 2, scale, bias)[0]


def _spectral_norm(x: Array) -> Array:
    return jaxnorm.spectral_norm(x, jnp.ones(x.shape[-1], "float32"))[0]


def _running(x: Array) -> Array:
    return jaxnorm.standardize(x, jaxnorm.update_moments(jaxnorm.init_moments(x[0]), x))


def _standardized_weights(dy: np.ndarray, x: np.ndarray) -> exact.Results:
    return exact.standardize(dy, x, np.ones(1), np.zeros(1), axes=[0], epsilon=1e-5)[:2]


def _flax(cls: Any, **options: Any) -> Layer:
    def layer(x: Array, scale: Array, bias: Array) -> Array:
        variables = {"params": {"scale": scale, "bias": bias}}
        variables["batch_stats"] = {"mean": bias, "var": scale}
        return cls(dtype=x.dtype, **options).apply(variables, x, mutable="batch_stats")[0]

    return layer


def _fused(cls: Any, **options: Any) -> Layer:
    """Flax's layer as a fused model. It fails if `fuse` warns that it found no norm."""

    def layer(*arrays: Array) -> Array:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "fuse: ")
            return _flax(jaxnorm.fuse(cls), **options)(*arrays)

    return layer


def _bare(name: str, layer: Layer, reference: Callable[..., exact.Results]) -> Case:
    return Case(name, _MATRIX, layer, reference, has_parameters=False)


_local_response_norm = partial(jaxnorm.local_response_norm, size=5, k=2, alpha=0.1, beta=0.75)
_batch_norm = _training(jaxnorm.batch_norm)
_by_row = partial(exact.standardize, axes=[-1], epsilon=1e-6)
_MATRIX, _IMAGES = (130, 72), (3, 9, 7, 64)

# The odd sizes leave a remainder after whole vectors and tiles.
CASES = [
    Case("layer_norm", (77, 1000), jaxnorm.layer_norm, _by_row),
    Case("layer_norm", (600, 4096), jaxnorm.layer_norm, _by_row),
    Case("rms_norm", (301, 128), _rms_norm, partial(_by_row, center=False)),
    Case("add_layer_norm", (67, 768), _with_residual, _by_row),
    Case(
        "group_norm with SiLU",
        _IMAGES,
        partial(jaxnorm.group_norm, num_groups=4, activation="silu"),
        partial(_by_row, axes=[1, 2, -1], groups=4, silu=True),
    ),
    Case("instance_norm", _IMAGES, jaxnorm.instance_norm, partial(_by_row, axes=[1, 2])),
    Case("batch_norm", _IMAGES, _batch_norm, partial(_by_row, axes=[0, 1, 2], epsilon=1e-5)),
    Case("batch_renorm", _MATRIX, _training(jaxnorm.batch_renorm, rmax=3, dmax=5), exact.renorm),
    Case("batch_norm's statistics", _IMAGES, _evaluating(jaxnorm.batch_norm), exact.evaluated),
    Case(
        "batch_renorm's statistics",
        _MATRIX,
        _evaluating(jaxnorm.batch_renorm, rmax=3, dmax=5),
        exact.evaluated,
    ),
    _bare("local_response_norm", _local_response_norm, exact.local_response),
    _bare("l2_normalize", jaxnorm.l2_normalize, partial(exact.by_length, axis=1)),
    _bare("weight_norm", jaxnorm.weight_norm, partial(exact.by_length, axis=0)),
    _bare("standardize_weights", jaxnorm.standardize_weights, _standardized_weights),
    _bare("spectral_norm", _spectral_norm, exact.spectral),
    _bare("standardize", _running, exact.running),
    Case("fuse of Flax's LayerNorm", (77, 1000), _fused(nn.LayerNorm), _by_row),
    Case(
        "fuse of Flax's BatchNorm",
        _IMAGES,
        _fused(nn.BatchNorm, use_running_average=False),
        partial(_by_row, axes=[0, 1, 2], epsilon=1e-5),
    ),
]


class Race(NamedTuple):
    name: str
    example: Shape  # the batch is as large as the device calls for
    layer: Layer
    flax: Layer


RACES = [
    Race("layer_norm", (768,), jaxnorm.layer_norm, _flax(nn.LayerNorm)),
    Race("layer_norm", (4096,), jaxnorm.layer_norm, _flax(nn.LayerNorm)),
    Race("rms_norm", (4096,), lambda x, scale, _: jaxnorm.rms_norm(x, scale), _flax(nn.RMSNorm)),
    Race(
        "group_norm", (32, 32, 256), partial(jaxnorm.group_norm, num_groups=32), _flax(nn.GroupNorm)
    ),
    Race("instance_norm", (32, 32, 64), jaxnorm.instance_norm, _flax(nn.InstanceNorm)),
    Race("batch_norm", (28, 28, 128), _batch_norm, _flax(nn.BatchNorm, use_running_average=False)),
]
