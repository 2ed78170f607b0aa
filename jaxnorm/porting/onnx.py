"""ONNX operators. The arguments are a node's attributes.

ONNX is channels-first and has no attribute for it, so add `axis=1` if you keep that layout.
`stash_type` is ignored: our statistics are always float32 or wider. So is opset 1's
`consumed_inputs`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnorm._core.checks import check_integer
from jaxnorm.porting import _checkpoint, _options, _tensors
from jaxnorm.porting._checkpoint import Naming, Variables
from jaxnorm.porting._options import Options

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "rms_norm",
    "variables",
]


def batch_norm(
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    *,
    spatial: int = 1,
    is_test: int = 0,
    consumed_inputs: Sequence[int] = (),
    ndim: int | None = None,
) -> Options:
    """The options for `BatchNormalization` of any opset, whose running variance is biased.

    `training_mode` and `is_test` are ignored: each call of our layer chooses its mode.
    `spatial=0` makes every axis but the first a feature axis. It sets `axis`, and needs the rank
    of the input, `ndim`.
    """
    where = "porting.onnx.batch_norm"
    options: Options = {"momentum": momentum, "epsilon": epsilon, "unbiased": False}
    if not spatial:
        if ndim is None:
            raise ValueError(
                f"{where}: spatial=0 keeps statistics for all axes after the first, which takes "
                "the rank of the input. Pass ndim=x.ndim."
            )
        options["axis"] = tuple(range(1, check_integer(where, "ndim", ndim, low=2)))
    return options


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
    """The options for `GroupNormalization`.

    Opset 18 has a scale and bias for each group, and we have them for each channel. Pass the
    number of channels to `variables` as `shape`.

    PyTorch exports group norm as `InstanceNormalization` with a constant for each group. Give
    `variables` the names of the real scale and bias, from the next `Mul` and `Add`, and `shape`.
    """
    return {"num_groups": num_groups, "epsilon": epsilon}


def instance_norm(epsilon: float = 1e-5, *, consumed_inputs: Sequence[int] = ()) -> Options:
    """The options for `InstanceNormalization`."""
    return {"epsilon": epsilon}


def local_response_norm(
    size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Options:
    """The options for `LRN`.

    ONNX divides `alpha` by `size`, and an even window has its extra channel after.
    """
    return _options.averaged_window("porting.onnx.local_response_norm", size, alpha, beta, bias)


def variables(
    weights: Any,
    prefix: Any = "",
    *,
    shape: int | Sequence[int] | None = None,
    ignore: str | Sequence[str] = (),
) -> Variables:
    """One node's initializers, as `porting.torch.variables` returns them.

    Args:
        weights: Arrays by name:
            `{t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}`.
        prefix: The node. Or the names of its inputs after the first, `node.input[1:]`. Or a
            string that they start with, if a dot, an underscore or a slash follows it, and then
            the specification's name for the input or PyTorch's.
        shape: The features' shape. Arrays are broadcast to it, and a value for each group is
            repeated over the group's channels. Without it, `(1, 1, C)` becomes `(C,)`.
        ignore: As for `porting.torch.variables`.
    """
    where = "porting.onnx.variables"
    tensors = _checkpoint.open_tensors(where, weights)
    node = prefix if hasattr(prefix, "op_type") else None
    if isinstance(prefix, str):
        naming = _checkpoint.find_layer(
            where, tensors, _namings(prefix), spare=["num_batches_tracked"], ignore=ignore
        )
    else:
        naming = _naming_of_inputs(where, prefix if node is None else node.input[1:])
        _checkpoint.require(where, tensors, naming.keys.values())
    arrays = {}
    for key in naming.keys.values():
        array = _tensors.widened(where, key, tensors[key])
        if shape is None:
            arrays[key] = _without_broadcast_axes(where, key, array, node)
        else:
            arrays[key] = _groups_repeated(array, _tensors.check_shape(where, shape), node)
    return _checkpoint.read_layer(where, arrays, naming, shape)


def _namings(prefix: str) -> list[Naming]:
    conventions = [
        ("scale", "B", "input_mean", "input_var"),
        ("scale", "B", "mean", "var"),  # before opset 14
        ("Scale", "B"),
        ("scale", "bias"),
        ("weight", "bias", "running_mean", "running_var"),
        ("gamma", "beta", "running_mean", "running_var"),
    ]
    return [Naming.under(prefix, mark, *names) for names in conventions for mark in "._/"]


def _naming_of_inputs(where: str, names: Any) -> Naming:
    if not isinstance(names, Sequence) or not 1 <= len(names) <= 4 or not any(names):
        raise ValueError(
            f"{where}: prefix is {names!r}, but must be a node, a string or one to four input "
            "names. Pass the node, or node.input[1:]."
        )
    # ONNX writes an optional input that is absent as an empty name.
    keys = Naming.under("", "", *names).keys
    return Naming("", {ours: key for ours, key in keys.items() if key})


def _attribute(node: Any, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _is_per_group(array: np.ndarray, node: Any) -> bool:
    return array.shape == (_attribute(node, "num_groups", -1),)


def _without_broadcast_axes(where: str, key: str, array: np.ndarray, node: Any) -> np.ndarray:
    """Drops the leading axes of size 1 that are not feature axes."""
    if node is None:
        return array.reshape(-1) if array.shape[-1:] == (array.size,) else array
    if _is_per_group(array, node):
        raise ValueError(
            f"{where}: {key!r} has a value for each of {array.size} groups, as in opset 18, but "
            "our layer has one for each channel. Pass the number of channels: shape=x.shape[1]."
        )
    if node.op_type not in ("LayerNormalization", "RMSNormalization"):
        return array
    axis = _attribute(node, "axis", -1)
    if axis >= 0 and array.shape[:1] == (1,):
        raise ValueError(
            f"{where}: {key!r} has shape {array.shape}, and axis={axis} does not say whether its "
            f"first axis is a feature axis. Pass shape=x.shape[{axis}:]."
        )
    while array.ndim > -axis > 0 and array.shape[0] == 1:
        array = array[0]
    return array


def _groups_repeated(array: np.ndarray, shape: tuple[int, ...], node: Any) -> np.ndarray:
    divides = array.ndim == len(shape) == 1 and array.size > 0 and shape[0] % array.size == 0
    if divides and (node is None or _is_per_group(array, node)):
        return np.repeat(array, shape[0] // array.size)
    return array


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
