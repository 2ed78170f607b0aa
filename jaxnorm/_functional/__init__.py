"""The public functions: argument checks, axis conventions and running statistics."""

import sys

from jaxnorm._functional import batch, lengths, running_moments

# A pickled layer names the module of each function that it holds, so earlier paths still resolve.
_MOVED = {"fold": batch, "renorm": batch, "standardize": running_moments, "weights": lengths}
sys.modules.update({f"{__name__}.{old}": new for old, new in _MOVED.items()})
