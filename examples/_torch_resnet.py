"""ResNet-18 in PyTorch, straight from a state dict: the reference for port_resnet.py."""

import numpy as np
import torch
from torch.nn import functional as F


@torch.no_grad()
def resnet18(
    weights: dict[str, np.ndarray], images: np.ndarray, *, training: bool
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """The logits for NHWC images, and the state dict after the call."""
    state = {name: torch.tensor(array) for name, array in weights.items()}

    def conv_norm(x: torch.Tensor, conv: str, norm: str, stride: int = 1) -> torch.Tensor:
        kernel = state[f"{conv}.weight"]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(state[f"{norm}.{name}"] for name in names), training=training)

    x = conv_norm(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", stride=2).relu()
    x = F.max_pool2d(x, 3, stride=2, padding=1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in state else 1
        y = conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2")
        if stride == 2:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    logits = F.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])
    return logits.numpy(), {name: tensor.numpy() for name, tensor in state.items()}
