"""ONNX operators. The arguments are a node's attributes.

ONNX is channels-first and has no attribute for it, so add `axis=1` if you keep that layout.
`stash_type` is ignored: our statistics are always float32 or wider.
"""

from collections.abc import Sequence
from typing import Any

from jaxnorm._core.checks import check_integer
from jaxnorm.porting import _shared
from jaxnorm.porting._shared import Options, Variables

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "rms_norm",
    "variables",
]


def batch_norm(epsilon: float = 1e-5, momentum: float = 0.9, training_mode: int = 0) -> Options:
    """The options for `BatchNormalization`, whose running variance is biased.

    `training_mode` is ignored: each call of our layer chooses its mode.
    """
    return {"momentum": momentum, "epsilon": epsilon, "unbiased": False}


def layer_norm(
    axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, *, ndim: int | None = None
) -> Options:
    """The options for `LayerNormalization`.

    ONNX normalizes over `axis` and all that follow. An `axis` that is not negative needs the
    rank of the input, `ndim`.
    """
    return {"axis": _axes_from("layer_norm", axis, ndim), "epsilon": epsilon}


def rms_norm(
    axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, *, ndim: int | None = None
) -> Options:
    """The options for `RMSNormalization`. The arguments are those of `layer_norm`."""
    return {"axis": _axes_from("rms_norm", axis, ndim), "epsilon": epsilon}


def group_norm(num_groups: int, epsilon: float = 1e-5, stash_type: int = 1) -> Options:
    """The options for `GroupNormalization` of opset 21, with a scale and bias for each channel."""
    return {"num_groups": num_groups, "epsilon": epsilon}


def instance_norm(epsilon: float = 1e-5) -> Options:
    """The options for `InstanceNormalization`."""
    return {"epsilon": epsilon}


def local_response_norm(
    size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Options:
    """The options for `LRN`.

    ONNX divides `alpha` by `size`, and an even window has its extra channel after.
    """
    return _shared.averaged_window("porting.onnx.local_response_norm", size, alpha, beta, bias)


def variables(weights: Any, prefix: str | Sequence[str] = "") -> Variables:
    """One node's initializers, as `porting.torch.variables` returns them.

    Args:
        weights: Arrays by name:
            `{t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}`.
        prefix: The names of the node's inputs after the first, `node.input[1:]`. Or a string
            that they start with, if a dot, an underscore or a slash follows it, and then the
            specification's name for the input or PyTorch's.
    """
    where = "porting.onnx.variables"
    if not isinstance(prefix, str):
        if not isinstance(prefix, Sequence) or not 1 <= len(prefix) <= 4 or not any(prefix):
            raise ValueError(
                f"{where}: prefix is {prefix!r}, but must be a string or one to four input "
                "names. Pass node.input[1:]."
            )
        # ONNX writes an optional input that is absent as an empty name.
        naming = {ours: key for ours, key in _shared.keys_under("", "", *prefix).items() if key}
        return _shared.read_layer(where, weights, [naming], complete=True)
    conventions = [
        ("scale", "B", "input_mean", "input_var"),
        ("scale", "B", "mean", "var"),  # before opset 14
        ("Scale", "B"),
        ("scale", "bias"),
        ("weight", "bias", "running_mean", "running_var"),
    ]
    namings = [_shared.keys_under(prefix, mark, *names) for names in conventions for mark in "._/"]
    return _shared.read_layer(where, weights, namings)


def _axes_from(layer: str, axis: int, ndim: int | None) -> tuple[int, ...]:
    where = f"porting.onnx.{layer}"
    first = check_integer(where, "axis", axis)
    if first >= 0:
        if ndim is None:
            raise ValueError(
                f"{where}: axis={axis} stands for all axes from there on, which takes the rank of "
                "the input. Pass ndim=x.ndim, or a negative axis."
            )
        first -= check_integer(where, "ndim", ndim, low=first + 1)
    return tuple(range(first, 0))
