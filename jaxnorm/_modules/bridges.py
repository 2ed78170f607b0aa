"""Reaching through `nnx.bridge`, whose wrappers hide one API's layers from the other's tools."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from flax import nnx

Path = tuple[Hashable, ...]


def is_bridge_call(context: Any) -> bool:
    """Whether a linen interceptor is at the call of a `ToLinen`."""
    return isinstance(context.module, nnx.bridge.ToLinen) and context.method_name == "__call__"


@contextmanager
def converting(bridge: Any, convert: Callable[[Any], Any]) -> Iterator[None]:
    """A bound `ToLinen` builds its NNX module in each call. Here it goes on with `convert`'s."""
    build = bridge.nnx_class
    object.__setattr__(bridge, "nnx_class", lambda *args, **kw: convert(build(*args, **kw)))
    try:
        yield
    finally:
        object.__setattr__(bridge, "nnx_class", build)


def surround(bridge: Any, around: Callable[..., Any]) -> None:
    """Sends each call of a `ToNNX`, which must be a copy, to `around(call, *args, **kwargs)`."""
    if "to_nnx__around" not in vars(bridge):
        object.__setattr__(bridge, "__class__", _surrounded(bridge.__class__))
    bridge.to_nnx__around = around  # under any other prefix, it would be taken for a variable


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
