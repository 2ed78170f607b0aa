"""Drop-ins for Equinox's normalization layers. They need the `equinox` extra."""

from jaxnorm.equinox._batch import BatchNorm
from jaxnorm.equinox._patch import patch
from jaxnorm.equinox._stateless import GroupNorm, LayerNorm, RMSNorm

__all__ = ["BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm", "patch"]
