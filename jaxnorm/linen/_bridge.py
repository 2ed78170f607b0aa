"""The one place where linen calls on NNX: for the model inside a `ToLinen`."""

from typing import Any

from jaxnorm._modules.patching import Adapters


def patch_nnx(model: Any, adapters: Adapters) -> tuple[Any, bool]:
    from jaxnorm.nnx._patch import patched  # late, since bridges run both ways

    return patched(model, adapters)
