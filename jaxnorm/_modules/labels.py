"""The labels that `param_labels` gives, and the search for the layers that get them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
from flax import linen as nn

from jaxnorm._modules.bridges import Path, converting, is_bridge_call

OTHER = "other"
NORM_LABELS = {"scale": "norm_scale", "bias": "norm_bias"}

LINEN_NORMS = (nn.BatchNorm, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.InstanceNorm)

# Part of jit's cache key. Without it, a layer inside a cached `nn.jit` would never be seen.
_search = jax.make_user_context(None)


def refuse_unseen(layers: Mapping[Path, Collection[Any]], fix: str) -> None:
    """Raises if a layer of unknown type may be a norm, going by the names of its parameters."""
    suspects = [
        "/".join(map(str, path)) or "the model itself"
        for path, names in layers.items()
        if NORM_LABELS.keys() & names and "kernel" not in names
    ]
    if suspects:
        raise ValueError(
            f"param_labels: {', '.join(suspects)} may be norms, but a linen layer shows its type "
            f"only when it is called, and these were not. {fix}"
        )


class NormSearch:
    """Collects the paths of norm layers: NNX's by looking, and linen's by watching a call.

    `visit(search, root, model)` does the looking, for the NNX model in a `ToLinen`.
    """

    def __init__(self, visit: Callable[["NormSearch", Path, Any], Any]) -> None:
        self._visit = visit
        self.paths: set[Path] = set()
        self.seen: set[Path] = set()  # the paths of all linen modules that ran
        self._root: Path | None = ()  # of the linen model that is running, if it has a known one

    def trace(self, call: Callable[[], Any]) -> Any:
        """Notes the norms that `call` uses, computing nothing. Returns the shapes of its result."""
        with _search(object()), nn.intercept_methods(self._intercept):
            return jax.eval_shape(call)

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if self._root is None or layer.scope is None:
            return method(*args, **kwargs)
        path = (*self._root, *layer.path)
        self.seen.add(path)
        if isinstance(layer, LINEN_NORMS):
            self.paths.add(path)
        if not is_bridge_call(context):
            return method(*args, **kwargs)
        with converting(layer, partial(self._visit, self, path)), self._at(None):
            return method(*args, **kwargs)

    def call_at(self, root: Path, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls a linen model whose own path is `root`."""
        with self._at(root):
            return call(*args, **kwargs)

    @contextmanager
    def _at(self, root: Path | None) -> Iterator[None]:
        outer, self._root = self._root, root
        try:
            yield
        finally:
            self._root = outer
