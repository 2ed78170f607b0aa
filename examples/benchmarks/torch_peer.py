"""The benchmarked layers in PyTorch."""

from collections.abc import Callable

import jax
import numpy as np
import torch
import torch.nn.functional as F
from cases import GROUPS, Case


def contender(
    case: Case, x: jax.Array, dy: jax.Array, backward: bool, compiled: bool
) -> Callable[[], object] | None:
    """A call on the same values, in the same memory layout. `None` if PyTorch lacks the layer."""
    if case.layer in ("renorm", "vmap of layer"):
        return None
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    dtype, channels = getattr(torch, x.dtype.name), x.shape[case.axis]
    by_row = case.layer in ("layer", "rms") or case.layer.startswith("l2")

    def convert(array: jax.Array) -> torch.Tensor:
        tensor = torch.tensor(np.asarray(array, np.float32), device=device).to(dtype)
        return tensor.movedim(case.axis, -1 if by_row else 1)  # a view: NHWC is channels_last

    source, grad = convert(x).requires_grad_(backward), convert(dy)
    # Only batch norm takes float32 parameters beside half precision on every device.
    kind = {"device": device, "dtype": torch.float32 if case.layer == "batch" else dtype}
    scale, bias = (torch.ones(channels, requires_grad=backward, **kind) for _ in range(2))
    mean, var = torch.zeros(channels, **kind), torch.ones(channels, **kind)
    layer = {
        "layer": lambda x: F.layer_norm(x, (channels,), scale, bias),
        "rms": lambda x: F.rms_norm(x, (channels,), scale, 1e-6),
        "l2 inside": lambda x: x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-12),
        "l2 max": lambda x: F.normalize(x, dim=-1),
        "l2 outside": lambda x: x / (torch.linalg.vector_norm(x, dim=-1, keepdim=True) + 1e-12),
        "batch": lambda x: F.batch_norm(x, mean, var, scale, bias, training=True),
        "group": lambda x: F.group_norm(x, GROUPS, scale, bias),
        "instance": lambda x: F.instance_norm(x, weight=scale, bias=bias),
        # On the CPU it takes half precision only with three axes.
        "lrn": lambda x: F.local_response_norm(x.flatten(2), 5, 5e-4, 0.75, 2.0).view(x.shape),
    }[case.layer]
    if compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, dynamic=False)

    def call() -> None:
        y = layer(source)
        if backward:
            torch.autograd.grad(y, (source, scale, bias), grad, allow_unused=True)
        if device == "cuda":
            torch.cuda.synchronize()

    return call
