"""The labels that `param_labels` gives, and the search for the layers that get them."""

from collections.abc import Callable, Iterator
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


class NormSearch:
    """Collects the paths of norm layers: NNX's by looking, and linen's by watching a call.

    `visit(search, root, model)` does the looking, for the NNX model in a `ToLinen`.
    """

    def __init__(self, visit: Callable[["NormSearch", Path, Any], Any]) -> None:
        self._visit = visit
        self.paths: set[Path] = set()
        self._root: Path | None = ()  # of the linen model that is running, if it has a known one

    def trace(self, call: Callable[[], Any]) -> None:
        """Notes the norms that `call` uses, computing nothing."""

        def run() -> None:
            call()

        with _search(object()), nn.intercept_methods(self._intercept):
            jax.eval_shape(run)

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if self._root is None or layer.scope is None:
            return method(*args, **kwargs)
        path = (*self._root, *layer.path)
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
