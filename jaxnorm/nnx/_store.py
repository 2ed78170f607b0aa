"""An NNX layer's variables: making them, and handing them to the shared code."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array

from jaxnorm._backends.spec import Shape
from jaxnorm._modules.batch import FINETUNED
from jaxnorm._modules.operands import Operands, output_dtype
from jaxnorm._modules.options import as_tuples, initial_value

Metadata = Mapping[str, Any]
NO_METADATA: Metadata = MappingProxyType({})


class FinetuneCount(nnx.Variable):
    """The number of batches in a layer's fine-tuning average.

    It is neither a `Param` nor a `BatchStat`, so those trees stay Flax's.
    `nnx.pop(model, FinetuneCount)` removes the counters, which ends an average.
    """


def variable_shape(num_features: int | Sequence[int]) -> Shape:
    return tuple(num_features) if isinstance(num_features, Sequence) else (num_features,)


def construct(layer: Any, arguments: dict[str, Any]) -> None:
    """Sets up a layer from its constructor's arguments, drawing keys in Flax's order."""
    options = {name: value for name, value in arguments.items() if name != "self"}
    rngs, shape = options.pop("rngs"), variable_shape(options["num_features"])
    for name in ("scale", "bias"):
        if f"use_{name}" not in options:
            continue
        init, metadata = options.pop(f"{name}_init"), options.pop(f"{name}_metadata")
        if options[f"use_{name}"]:
            value = initial_value(name, init, rngs.params(), shape, options["param_dtype"])
            setattr(layer, name, nnx.Param(value, **metadata))
        else:
            setattr(layer, name, nnx.data(None))
    for name in ("mean", "var"):
        if f"{name}_init" in options:
            init = options.pop(f"{name}_init")
            key = rngs.params() if callable(init) else None
            setattr(layer, name, nnx.BatchStat(initial_value(name, init, key, shape, jnp.float32)))
    for name, value in options.items():
        setattr(layer, name, as_tuples(value))


def _widens(x: Array, dtype: Any) -> bool:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.issubdtype(x.dtype, jnp.inexact) and jnp.promote_types(x.dtype, dtype) == dtype


def _unflatten(value: Any, shape: Shape) -> Any:
    """NNX keeps the variables of several feature axes flat. The functions reject other misfits."""
    is_flat = value is not None and value.shape == (math.prod(shape),)
    return value.reshape(shape) if is_flat else value


class NnxStore:
    """A `Store` over a layer's attributes."""

    initializing = False

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def operands(self, x: Array, shape: Shape, residual: Array | None = None) -> Operands:
        layer = self.layer
        names = [name for name in ("mean", "var", "scale", "bias") if hasattr(layer, name)]
        values = tuple(map(self.read, names))
        if layer.promote_dtype is dtypes.promote_dtype:
            dtype = output_dtype(layer.dtype, x, residual, *values)
            values = jax.tree.map(lambda value: jnp.asarray(value, dtype), values)
            # Widening changes no value, and would double the memory that a kernel reads.
            promoted = x if _widens(x, dtype) else x.astype(dtype)
        else:
            promoted, *values = layer.promote_dtype((x, *values), dtype=layer.dtype)
        # The running statistics have a say in the dtype, but their converted copies go unused.
        converted = dict(zip(names, values, strict=True))
        scale, bias = (_unflatten(converted.get(name), shape) for name in ("scale", "bias"))
        if layer.promote_dtype is not dtypes.promote_dtype:
            dtype = output_dtype(layer.dtype, promoted, residual, scale, bias)
        # A residual stream keeps its precision, whatever the layer's dtype.
        return Operands(promoted if residual is None else x, scale, bias, dtype)

    def moments(self, shape: Shape) -> tuple[Array, Array]:
        return _unflatten(self.read("mean"), shape), _unflatten(self.read("var"), shape)

    def read(self, name: str) -> Array | None:
        variable = getattr(self.layer, name, None)
        return None if variable is None else variable[...]

    def write(self, name: str, value: Array) -> None:
        variable = getattr(self.layer, name, None)
        if variable is None:
            kind = FinetuneCount if name == FINETUNED else nnx.BatchStat
            setattr(self.layer, name, kind(value))
        else:
            variable[...] = value.reshape(variable.shape)

    def writable(self, name: str) -> bool:
        return True
