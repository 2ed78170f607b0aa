"""The one place where NNX calls on linen: for the model inside a `ToNNX`."""

from typing import Any

from jaxnorm._modules.patching import Adapters


def patch_linen(model: Any, adapters: Adapters) -> Any:
    from jaxnorm.linen._patch import patched  # late, since bridges run both ways

    return patched(model, adapters)


def recalibrating_linen(with_room: Any) -> Any:
    from jaxnorm.linen._flax_batch import recalibrating

    return recalibrating(with_room)


def freezing_linen(freeze_nnx: Any) -> Any:
    from jaxnorm.linen._flax_batch import freezing

    return freezing(freeze_nnx)
