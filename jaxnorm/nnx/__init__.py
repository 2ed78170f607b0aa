"""Normalization layers for `flax.nnx`. Those that Flax has are drop-ins for Flax's."""

import jax

try:
    import flax.nnx
except (ImportError, AttributeError) as error:
    import flax

    raise ImportError(
        f"jaxnorm.nnx needs flax.nnx, but that of flax {flax.__version__} fails to import on jax "
        f"{jax.__version__} ({error}). Install versions that fit together:\n"
        '    pip install --upgrade flax "jax!=0.12.2"\n'
        "The functions and jaxnorm.linen work without NNX."
    ) from error

from jaxnorm import audit, fuse
from jaxnorm.nnx._batch import BatchNorm, BatchRenorm, start_finetuning
from jaxnorm.nnx._freeze import freeze
from jaxnorm.nnx._labels import param_labels
from jaxnorm.nnx._patch import patch
from jaxnorm.nnx._recalibrate import recalibrate
from jaxnorm.nnx._running import RunningNorm
from jaxnorm.nnx._stateless import GroupNorm, InstanceNorm, LayerNorm, LocalResponseNorm, RMSNorm
from jaxnorm.nnx._store import FinetuneCount
from jaxnorm.nnx._weights import SpectralNorm, WeightNorm, WeightStandardization

__all__ = [
    "BatchNorm",
    "BatchRenorm",
    "FinetuneCount",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "LocalResponseNorm",
    "RMSNorm",
    "RunningNorm",
    "SpectralNorm",
    "WeightNorm",
    "WeightStandardization",
    "audit",
    "freeze",
    "fuse",
    "param_labels",
    "patch",
    "recalibrate",
    "start_finetuning",
]
