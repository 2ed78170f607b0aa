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


def is_bridge_call(context: Any) -> bool:
    """Whether a linen interceptor is at the call of a `ToLinen`."""
    nnx = loaded_nnx()
    is_bridge = nnx is not None and isinstance(context.module, nnx.bridge.ToLinen)
    return is_bridge and context.method_name == "__call__"


@contextmanager
def converting(bridge: Any, convert: Callable[[Any], Any]) -> Iterator[None]:
    """A bound `ToLinen` builds its NNX module in each call. Here it goes on with `convert`'s."""
    build = bridge.nnx_class
    object.__setattr__(bridge, "nnx_class", lambda *args, **kw: convert(build(*args, **kw)))
    try:
        yield
    finally:
        object.__setattr__(bridge, "nnx_class", build)
