"""Haiku. Its `apply` is a pure function already."""

from typing import Any

import haiku as hk
import jax

from jaxnorm._models.frameworks import Framework, Function
from jaxnorm._models.function import Fused


class Haiku(Framework):
    models = (
        hk.Transformed,
        hk.TransformedWithState,
        hk.MultiTransformed,
        hk.MultiTransformedWithState,
        hk.Module,
    )

    def fuse(self, model: Any) -> Any:
        if not isinstance(model, tuple):
            raise TypeError(
                "fuse: a Haiku module does not hold its parameters, so it cannot be fused alone. "
                "Write jaxnorm.fuse(hk.transform(f)), or the same with hk.transform_with_state."
            )
        init, apply = model
        fused = jax.tree.map(lambda fn: fn if isinstance(fn, Fused) else Fused(fn), apply)
        return type(model)(init, fused)  # type: ignore[call-arg]

    def name_of_model(self, fn: Function) -> str | None:
        if not (getattr(fn, "__module__", None) or "").startswith("haiku."):
            return None
        return getattr(getattr(fn, "_original_fn", fn), "__name__", "the Haiku model")

    def as_function(self, model: Any, args: Any) -> Function:
        return getattr(model, "apply", model)


FRAMEWORK = Haiku()
