"""The adapter for the hand-written NNX norms that `audit` recognizes."""

from typing import Any

from flax import nnx

from jaxnorm._modules.audit.recognition import is_reading, run_as_norm
from jaxnorm.nnx._patch import origin


def run_recognized(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One of our norms, if the layer computes that in this call, and otherwise its own code."""
    method = origin(type(layer)).__call__

    def alone(parts: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        twin = nnx.merge(*parts, copy=True)
        return method(twin, *args, **kwargs), nnx.split(twin, graph=True)

    y = None if is_reading.get() else run_as_norm(alone, nnx.split(layer, graph=True), args, kwargs)
    return method(layer, *args, **kwargs) if y is None else y
