"""Every operation in jax.numpy. This backend serves every call on every platform.

The formulas are shaped so that XLA fuses them into few passes over memory. After a change, count
those with examples/benchmarks/gpu_passes.py.
"""

from jaxnorm._backends.xla.local_response import lrn_backward, lrn_forward
from jaxnorm._backends.xla.normalize import apply, backward, forward, input_grad, sums
from jaxnorm._backends.xla.statistics import count, moments

__all__ = [
    "apply",
    "backward",
    "count",
    "forward",
    "input_grad",
    "lrn_backward",
    "lrn_forward",
    "moments",
    "sums",
]
