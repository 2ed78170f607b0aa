"""Where a wrapper keeps its own variables for each parameter of the layer that it wraps."""

from collections.abc import Mapping
from typing import Any

from flax import nnx

Path = tuple[Any, ...]


class ByPath(nnx.Dict):
    """Its keys are paths written out, as in `"('kernel',)"`.

    Flax's wrappers use the tuples as keys. Orbax and msgpack write those out in just this way, and
    `nnx.update` would not know them again in what is read back.
    """

    def __init__(self, variables: Mapping[Path, Any]) -> None:
        super().__init__({str(path): variable for path, variable in variables.items()})

    # `nnx.update` calls this for a key that we lack. If it stops doing so, Flax raises on a tuple.
    def _graph_node_set_key(self, key: Any, value: Any) -> None:
        if isinstance(key, tuple):
            nnx.update(self, {str(key): value})
        elif not isinstance(value, nnx.Variable) and str(key).endswith("'bias')"):
            self[str(key)] = nnx.Param(value)  # a scale that only Flax's filter would have made
        else:
            super()._graph_node_set_key(key, value)
