"""Normalization layers for `flax.linen`. Those that Flax has are drop-ins for Flax's."""

from jaxnorm.linen._batch import BatchNorm, BatchRenorm
from jaxnorm.linen._labels import param_labels
from jaxnorm.linen._patch import patch
from jaxnorm.linen._recalibrate import recalibrate
from jaxnorm.linen._running import RunningNorm
from jaxnorm.linen._stateless import GroupNorm, InstanceNorm, LayerNorm, LocalResponseNorm, RMSNorm
from jaxnorm.linen._weights import SpectralNorm, WeightNorm, WeightStandardization

__all__ = [
    "BatchNorm",
    "BatchRenorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "LocalResponseNorm",
    "RMSNorm",
    "RunningNorm",
    "SpectralNorm",
    "WeightNorm",
    "WeightStandardization",
    "param_labels",
    "patch",
    "recalibrate",
]
