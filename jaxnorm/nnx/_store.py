"""An NNX layer's variables: making them, and handing them to the shared code."""

import math
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import wraps
from types import MappingProxyType
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array

from jaxnorm._backends.spec import Shape
from jaxnorm._modules.options import as_tuples, initial_value, scale_initializer
from jaxnorm._modules.store import Operands, output_dtype
from jaxnorm._modules.subclasses import contested, declared, refuse_clashes

Metadata = Mapping[str, Any]
NO_METADATA: Metadata = MappingProxyType({})


class FinetuneCount(nnx.Variable):
    """The number of batches in a layer's fine-tuning average.

    It is neither a `Param` nor a `BatchStat`, so those trees stay Flax's.
    `nnx.pop(model, FinetuneCount)` removes the counters, which ends an average.
    """


def variable_shape(num_features: int | Sequence[int]) -> Shape:
    return tuple(num_features) if isinstance(num_features, Sequence) else (num_features,)


def construct(arguments: Mapping[str, Any]) -> None:
    """Gives a layer its options and its variables, from its constructor's `arguments` by name."""
    layer, rngs = arguments["self"], arguments["rngs"]
    options = {
        name: as_tuples(value)
        for name, value in arguments.items()
        if name not in ("self", "rngs") and not name.endswith(("_init", "_metadata"))
    }
    _set_options(layer, options)
    shape = variable_shape(layer.num_features)
    for name in ("scale", "bias"):  # Flax draws their keys in this order
        if options[f"use_{name}"]:
            init = arguments[f"{name}_init"]
            if name == "scale":
                init = scale_initializer(init, options.get("scale_offset", 0.0))
            value = initial_value(name, init, rngs.params(), shape, layer.param_dtype)
            setattr(layer, name, nnx.Param(value, **arguments[f"{name}_metadata"]))
        elif name == "scale" or not isinstance(layer, nnx.RMSNorm):  # Flax's has no `bias` at all
            setattr(layer, name, nnx.data(None))
    dtype = jax.dtypes.canonicalize_dtype(float if layer.param_dtype == np.float64 else np.float32)
    for name in ("mean", "var") if isinstance(layer, nnx.BatchNorm) else ():
        key = rngs.params() if callable(init := arguments[f"{name}_init"]) else None
        setattr(layer, name, nnx.BatchStat(initial_value(name, init, key, shape, dtype)))


def _set_options(layer: Any, options: dict[str, Any]) -> None:
    if names := contested(type(layer)):
        given = {name: options.get(name, default) for name, default in names.items()}
        refuse_clashes(layer, declared(type(layer)) | vars(layer), given)
        _given.get({})[id(layer)] = given
    for name, value in options.items():
        setattr(layer, name, value)


# Collects the options that our constructor is given while a subclass's constructor runs.
_given: ContextVar[dict[int, dict[str, Any]]] = ContextVar("given")


class GuardsItsOptions:
    """Refuses a subclass whose constructor goes on to set one of our options for its own use."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" not in vars(cls) or cls.__module__.startswith("jaxnorm."):
            return
        original = cls.__init__

        @wraps(original)
        def checked(self: Any, *args: Any, **kwargs: Any) -> None:
            given = _given.get({})
            token = _given.set(given)
            try:
                original(self, *args, **kwargs)
            finally:
                _given.reset(token)
            refuse_clashes(self, vars(self), given.get(id(self), {}))

        cls.__init__ = checked  # type: ignore[method-assign]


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
        names = ["mean", "var"] if hasattr(layer, "momentum") and hasattr(layer, "mean") else []
        has_bias = not isinstance(layer, nnx.RMSNorm) or getattr(layer, "use_bias", False)
        names += ["scale", "bias"] if has_bias else ["scale"]
        values = {name: self.read(name) for name in names}
        # Flax's own function would narrow x and the parameters to `dtype`, which may not hold them.
        if layer.promote_dtype is not dtypes.promote_dtype:
            x, *rest = layer.promote_dtype((x, *values.values()), dtype=layer.dtype)
            values = {n: v for n, v in zip(names, rest, strict=True) if n in ("scale", "bias")}
        dtype = output_dtype(layer.dtype, x, *others, *values.values())
        scale, bias = (_unflatten(values.get(name), shape) for name in ("scale", "bias"))
        return x, scale, bias, dtype

    def moments(self, shape: Shape, dtype: Any) -> tuple[Array, Array]:
        return _unflatten(self.read("mean"), shape), _unflatten(self.read("var"), shape)

    def starts_from_defaults(self) -> bool:
        return self.layer.counts_from_defaults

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
