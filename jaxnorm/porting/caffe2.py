"""Caffe2's layers and operators, as of PyTorch 1.5. `order` sets `axis`."""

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
    "variables",
]


def batch_norm(
    momentum: float = 0.9,
    order: str = "NCHW",
    scale_init_value: float = 1.0,
    *,
    epsilon: float = 1e-5,
) -> Options:
    """The options for the `BatchNormalization` layer and the `SpatialBN` operator.

    The running variance is biased, as in Caffe2's CPU code.
    """
    options = {"momentum": momentum, "epsilon": epsilon, "unbiased": False}
    return options | _layout("batch_norm", order) | _shared.module_options(scale=scale_init_value)


def layer_norm(
    dim_in: int | Sequence[int] | None = None,
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
) -> Options:
    """The options for `brew.layer_norm`. For the bare operator, pass its `epsilon=1e-5`.

    Caffe2 normalizes over `axis` and all that follow. If any follow an `axis` that is not
    negative, pass their shape, with that of `axis`, as `dim_in`.
    """
    where = "porting.caffe2.layer_norm"
    first = check_integer(where, "axis", axis)
    end = 0 if first < 0 else first + _shared.count_axes(where, "dim_in", dim_in)
    initial = _shared.module_options(scale=initial_scale, bias=initial_bias)
    return {"axis": tuple(range(first, end)), "epsilon": epsilon} | initial


def group_norm(
    dim_in: int | None = None,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    *,
    group: int = 32,
    epsilon: float = 1e-5,
    order: str = "NCHW",
) -> Options:
    """The options for `brew.spatial_gn` and the `GroupNorm` operator."""
    _shared.count_axes("porting.caffe2.group_norm", "dim_in", dim_in)
    initial = _shared.module_options(scale=init_scale, bias=init_bias)
    return {"num_groups": group, "epsilon": epsilon} | _layout("group_norm", order) | initial


def instance_norm(
    dim_in: int | None = None, order: str = "NCHW", *, epsilon: float = 1e-5
) -> Options:
    """The options for `brew.instance_norm` and the `InstanceNorm` operator."""
    _shared.count_axes("porting.caffe2.instance_norm", "dim_in", dim_in)
    return {"epsilon": epsilon} | _layout("instance_norm", order)


def local_response_norm(
    size: int, alpha: float, beta: float, bias: float = 1.0, order: str = "NCHW"
) -> Options:
    """The options for the `LRN` operator, which divides `alpha` by an odd `size`."""
    where = "porting.caffe2.local_response_norm"
    window = _shared.averaged_window(where, size, alpha, beta, bias)
    if size % 2 == 0:
        raise ValueError(f"{where}: size is {size}, but Caffe2 defines only odd windows.")
    return window | _layout("local_response_norm", order)


def variables(weights: Any, prefix: str = "") -> Variables:
    """One layer's blobs, as `porting.torch.variables` returns them.

    The blob `running_inv_var`, or `riv`, holds the variance and not its inverse.

    Args:
        weights: A mapping from blob names to arrays.
        prefix: The layer's name. `"bn"` finds `bn/scale`, `bn/bias`, `bn/running_mean` and
            `bn/running_inv_var`, or `brew`'s `bn_s`, `bn_b`, `bn_rm` and `bn_riv`.
    """
    names = ("scale", "bias", "running_mean", "running_inv_var")
    namings = [
        _shared.keys_under(prefix, "_", "s", "b", "rm", "riv"),
        _shared.keys_under(prefix, "/", *names),
        _shared.keys_under(prefix, "_", *names),
    ]
    return _shared.read_layer("porting.caffe2.variables", weights, namings)


def _layout(layer: str, order: str) -> Options:
    if order not in ("NCHW", "NHWC"):
        raise ValueError(
            f"porting.caffe2.{layer}: order is {order!r}, but must be 'NCHW' or 'NHWC'."
        )
    return {"axis": 1 if order == "NCHW" else -1}
