"""Reaching through `nnx.bridge.ToLinen`, which hides NNX layers from linen's tools.

Nothing here imports NNX, so linen models work where that cannot be imported.
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

Path = tuple[Hashable, ...]


def loaded_nnx() -> Any:
    """`flax.nnx`, or `None` if nobody has imported it. Then no NNX module exists."""
    return sys.modules.get("flax.nnx")


def is_bridge(layer: Any) -> bool:
    nnx = loaded_nnx()
    return nnx is not None and isinstance(layer, nnx.bridge.ToLinen | nnx.bridge.ToNNX)


def is_bridge_call(context: Any) -> bool:
    """Whether a linen interceptor is at the call of a `ToLinen`."""
    return is_bridge(context.module) and context.method_name == "__call__"


@contextmanager
def converting(bridge: Any, convert: Callable[[Any], Any]) -> Iterator[None]:
    """A bound `ToLinen` builds its NNX module in each call. Here it goes on with `convert`'s."""
    build = bridge.nnx_class
    object.__setattr__(bridge, "nnx_class", lambda *args, **kw: convert(build(*args, **kw)))
    try:
        yield
    finally:
        object.__setattr__(bridge, "nnx_class", build)
