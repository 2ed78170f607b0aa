"""A linen layer's variables."""

from collections.abc import Sequence
from typing import Any

from flax import linen as nn
from jax import Array

from jaxnorm._backends.spec import Shape
from jaxnorm._modules.batch import FINETUNED, SBX_STEPS, STEPS
from jaxnorm._modules.options import are_default_moments, initial_value, scale_initializer
from jaxnorm._modules.store import Operands, output_dtype
from jaxnorm._modules.subclasses import check_fields


class LinenStore:
    """A `Store` that creates variables on first use, as a compact method does."""

    def __init__(self, layer: Any) -> None:
        check_fields(layer)
        self.layer = layer
        self.initializing: bool = layer.is_initializing()

    def _parameter(self, name: str, shape: Shape) -> Array | None:
        layer = self.layer
        if not getattr(layer, f"use_{name}", False):
            return None
        init = getattr(layer, f"{name}_init")
        if name == "scale":
            init = scale_initializer(init, getattr(layer, "scale_offset", 0.0))
        return layer.param(
            name, lambda key: initial_value(name, init, key, shape, layer.param_dtype)
        )

    def operands(self, x: Array, shape: Shape, others: Sequence[Array | None]) -> Operands:
        scale, bias = self._parameter("scale", shape), self._parameter("bias", shape)
        return x, scale, bias, output_dtype(self.layer.dtype, x, *others, scale, bias)

    def moments(self, shape: Shape, dtype: Any) -> tuple[Array, Array]:
        def create(name: str) -> Any:
            init = getattr(self.layer, f"{name}_init")
            key = self.layer.make_rng("params") if callable(init) else None
            return initial_value(name, init, key, shape, dtype)

        mean, var = (
            self.layer.variable("batch_stats", name, create, name).value for name in ("mean", "var")
        )
        return mean, var

    def starts_from_defaults(self) -> bool:
        return are_default_moments(self.layer.mean_init, self.layer.var_init)

    def _address(self, name: str) -> tuple[str, str]:
        """The collection and the name under which linen keeps a statistic or a counter."""
        if name == STEPS and self.layer.has_variable("batch_stats", SBX_STEPS):
            return "batch_stats", SBX_STEPS
        return ("finetune", "count") if name == FINETUNED else ("batch_stats", name)

    def read(self, name: str) -> Array | None:
        return nn.unbox(self.layer.get_variable(*self._address(name)))

    def write(self, name: str, value: Array) -> None:
        if name == FINETUNED and not self.writable(name):
            raise ValueError(
                f"{type(self.layer).__name__}: finetune=True and momentum=None count batches in "
                "the 'finetune' collection, which is not mutable here. Pass "
                "mutable=['batch_stats', 'finetune'] and feed both to the next call. In nn.scan "
                "and nn.vmap, list 'finetune' wherever 'batch_stats' is."
            )
        old = self.layer.get_variable(*self._address(name))
        boxed = value if old is None else nn.meta.replace_boxed(old, value)
        self.layer.put_variable(*self._address(name), boxed)

    def writable(self, name: str) -> bool:
        return self.layer.is_mutable_collection(self._address(name)[0])
