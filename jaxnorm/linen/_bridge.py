"""The one place where linen calls on NNX: for the model inside a `ToLinen`.

The imports wait for such a model, so that linen works where NNX cannot be imported. Only linen's
public functions import this file. What NNX uses of linen is handed these functions as arguments.
"""

from typing import Any

from jaxnorm._modules.patching import Adapters


def patch_nnx(model: Any, adapters: Adapters) -> tuple[Any, bool]:
    from jaxnorm.nnx import _patch

    return _patch.patched(model, adapters)


def with_room_for_tallies(model: Any, pooled: bool) -> Any:
    from jaxnorm.nnx import _recalibrate

    return _recalibrate.with_room_for_tallies(model, pooled)
