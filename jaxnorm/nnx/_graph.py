"""Finding the variables of an NNX model, and reaching through its `nnx.bridge.ToNNX` wrappers."""

from collections.abc import Callable
from functools import cache
from typing import Any

from flax import nnx

from jaxnorm._modules.bridges import Path


def surround(layer: Any, around: Callable[..., Any]) -> None:
    """Sends each call of `layer`, which must be a copy, to `around(call, *args, **kwargs)`."""
    if "to_nnx__around" not in vars(layer):
        object.__setattr__(layer, "__class__", _surrounded(layer.__class__))
    layer.to_nnx__around = around  # under any other prefix, a `ToNNX` would take it for a variable


@cache
def _surrounded(cls: Any) -> type:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.to_nnx__around(cls.__call__.__get__(self), *args, **kwargs)

    return type(cls.__name__, (cls,), {"__call__": call})


def owners(model: Any) -> dict[Path, Any]:
    """All that may hold a layer's variables, by path. A `ToNNX` keeps its layers' in dicts."""
    nodes = nnx.iter_graph(model, graph=True)
    return {path: node for path, node in nodes if isinstance(node, nnx.Module | dict)}


def members(owner: Any) -> dict[str, Any]:
    return owner if isinstance(owner, dict) else vars(owner)


def put(owner: Any, name: str, variable: nnx.Variable) -> None:
    if isinstance(owner, dict):
        owner[name] = variable
    else:
        setattr(owner, name, variable)
