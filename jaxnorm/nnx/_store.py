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
from jaxnorm._modules.options import Init, as_tuples, initial_value
from jaxnorm._modules.store import Operands, output_dtype

Metadata = Mapping[str, Any]
NO_METADATA: Metadata = MappingProxyType({})


class FinetuneCount(nnx.Variable):
    """The number of batches in a layer's fine-tuning average.

    It is neither a `Param` nor a `BatchStat`, so those trees stay Flax's.
    `nnx.pop(model, FinetuneCount)` removes the counters, which ends an average.
    """


def variable_shape(num_features: int | Sequence[int]) -> Shape:
    return tuple(num_features) if isinstance(num_features, Sequence) else (num_features,)


def add_parameter(
    layer: Any, name: str, used: bool, init: Init, metadata: Metadata, rngs: nnx.Rngs
) -> None:
    """Adds the scale or the bias, once the layer has its options. Flax draws keys in that order."""
    if not used:
        setattr(layer, name, nnx.data(None))
        return
    shape = variable_shape(layer.num_features)
    value = initial_value(name, init, rngs.params(), shape, layer.param_dtype)
    setattr(layer, name, nnx.Param(value, **metadata))


def add_statistic(layer: Any, name: str, init: Init, rngs: nnx.Rngs) -> None:
    key = rngs.params() if callable(init) else None
    value = initial_value(name, init, key, variable_shape(layer.num_features), jnp.float32)
    setattr(layer, name, nnx.BatchStat(value))


def set_options(layer: Any, **options: Any) -> None:
    for name, value in options.items():
        setattr(layer, name, as_tuples(value))


def _unflatten(value: Any, shape: Shape) -> Any:
    """NNX keeps the variables of several feature axes flat. The functions reject other misfits."""
    is_flat = value is not None and value.shape == (math.prod(shape),)
    return value.reshape(shape) if is_flat else value


class NnxStore:
    """A `Store` over a layer's attributes."""

    initializing = False

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def operands(self, x: Array, shape: Shape, others: Sequence[Array | None]) -> Operands:
        layer = self.layer
        # The running statistics have a say in the dtype, but are never converted themselves.
        names = [name for name in ("mean", "var", "scale", "bias") if hasattr(layer, name)]
        values = {name: self.read(name) for name in names}
        # Flax's own function would narrow x and the parameters to `dtype`, which may not hold them.
        if layer.promote_dtype is not dtypes.promote_dtype:
            x, *rest = layer.promote_dtype((x, *values.values()), dtype=layer.dtype)
            values = {n: v for n, v in zip(names, rest, strict=True) if n in ("scale", "bias")}
        dtype = output_dtype(layer.dtype, x, *others, *values.values())
        scale, bias = (_unflatten(values.get(name), shape) for name in ("scale", "bias"))
        return Operands(x, scale, bias, dtype)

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
