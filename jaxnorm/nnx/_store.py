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
        # The running statistics have a say in the dtype, but are never converted themselves.
        names = [name for name in ("mean", "var", "scale", "bias") if hasattr(layer, name)]
        values = {name: self.read(name) for name in names}
        if layer.promote_dtype is dtypes.promote_dtype:
            dtype = output_dtype(layer.dtype, x, residual, *values.values())
            parameters = values["scale"], values.get("bias")
            scale, bias = jax.tree.map(lambda value: jnp.asarray(value, dtype), parameters)
            # Widening changes no value, and would double the memory that a kernel reads.
            promoted = x if _widens(x, dtype) else x.astype(dtype)
        else:
            promoted, *rest = layer.promote_dtype((x, *values.values()), dtype=layer.dtype)
            values = dict(zip(names, rest, strict=True))
            scale, bias = values["scale"], values.get("bias")
            dtype = output_dtype(layer.dtype, promoted, residual, scale, bias)
        if residual is None:  # a residual stream keeps its precision, whatever the layer's dtype
            x = promoted
        return Operands(x, _unflatten(scale, shape), _unflatten(bias, shape), dtype)

    def moments(self, shape: Shape) -> tuple[Array, Array]:
        return _unflatten(self.read("mean"), shape), _unflatten(self.read("var"), shape)

    def read(self, name: str) -> Array | None:
        variable = getattr(self.layer, name, None)
        return None if variable is None else variable[...]

    def write(self, name: str, value: Array) -> None:
        variable = getattr(self.layer, name, None)
        if variable is not None:
            variable.set_value(value.reshape(variable.shape))
        elif isinstance(value, jax.core.Tracer):
            # Some transforms would drop a new variable, and each batch would count as the first.
            raise ValueError(
                f"{type(self.layer).__name__}: fine-tuning needs a counter, which cannot be added "
                "under a transform. Call jaxnorm.nnx.start_finetuning(model) first."
            )
        else:  # every other variable comes from the constructor
            setattr(self.layer, name, FinetuneCount(value))

    def writable(self, name: str) -> bool:
        return True
