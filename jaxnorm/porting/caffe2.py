"""Caffe2's layers and operators, as of PyTorch 1.5. `order` sets `axis`.

The functions take an operator's arguments as a NetDef holds them. `order` may be bytes. `is_test`
is ignored, since each call of our layer chooses its mode, and so are those that choose an engine.
"""

import numbers
from collections.abc import Sequence
from typing import Any

from jaxnorm._core.checks import check_integer, check_scalar
from jaxnorm.porting import _checkpoint, _options
from jaxnorm.porting._checkpoint import Naming, Variables
from jaxnorm.porting._options import Options

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "variables",
]

_UNSET: Any = object()
_NO_EFFECT = (
    "is_test",
    "engine",
    "use_cudnn",
    "cudnn_exhaustive_search",
    "exhaustive_search",
    "ws_nbytes_limit",
)
# What a workspace holds beside a layer's variables: one batch's moments, and the optimizer's state.
_SPARE_BLOBS = ("sm", "siv", "mean", "std", "stdev", "*grad", "*_momentum", "*_moment")


def batch_norm(
    size_or_momentum: float | None = _UNSET,
    /,
    order: str | bytes = "NCHW",
    scale_init_value: float = 1.0,
    *,
    dim_in: int | None = None,
    momentum: float | None = _UNSET,
    epsilon: float = 1e-5,
    init_scale: float | None = None,
    init_bias: float = 0.0,
    **netdef: Any,
) -> Options:
    """The options for `brew.spatial_bn`, the `BatchNormalization` layer and `SpatialBN`.

    `brew` takes the size first and the layer takes the momentum first, so an integer above 1 in
    that place is the size. For a single channel, write `dim_in=1`. The default momentum is 0.9.

    `brew`'s `init_scale` is the layer's `scale_init_value`. `num_batches` counts the devices that
    share statistics, and is ignored: give our layer an `axis_name` for that.

    The running variance is biased, as in Caffe2's CPU code of that version. Its cuDNN code, and
    later versions, stored the unbiased one: set `unbiased=True` to go on training such a model.
    """
    where = "porting.caffe2.batch_norm"
    _options.check_names(where, netdef, (*_NO_EFFECT, "num_batches"))
    if init_scale is not None and scale_init_value not in (1, init_scale):
        raise TypeError(f"{where}: init_scale and scale_init_value mean the same. Pass only one.")
    _options.count_axes(where, "dim_in", dim_in)
    if size_or_momentum is not _UNSET:
        is_size = isinstance(size_or_momentum, numbers.Integral) and int(size_or_momentum) > 1
        if is_size or momentum is not _UNSET:
            check_integer(where, "dim_in", size_or_momentum, low=1)
        else:
            momentum = size_or_momentum
    if momentum is _UNSET:
        momentum = 0.9
    if momentum is not None:
        momentum = check_scalar(where, "momentum", momentum, 0, 1)
    options = {"momentum": momentum, "epsilon": epsilon, "unbiased": False}
    scale = scale_init_value if init_scale is None else init_scale
    return options | _layout(where, order) | _options.module_options(scale=scale, bias=init_bias)


def layer_norm(
    dim_in: int | Sequence[int] | None = None,
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
    *,
    elementwise_affine: bool = True,
    **netdef: Any,
) -> Options:
    """The options for `brew.layer_norm`. For the bare operator, pass its `epsilon=1e-5`.

    Caffe2 normalizes over `axis` and all that follow. If any follow an `axis` that is not
    negative, pass their shape, with that of `axis`, as `dim_in`.
    """
    where = "porting.caffe2.layer_norm"
    _options.check_names(where, netdef, _NO_EFFECT)
    first = check_integer(where, "axis", axis)
    end = 0 if first < 0 else first + _options.count_axes(where, "dim_in", dim_in)
    initial = _options.module_options(
        elementwise_affine, elementwise_affine, scale=initial_scale, bias=initial_bias
    )
    return {"axis": tuple(range(first, end)), "epsilon": epsilon} | initial


def group_norm(
    dim_in: int | None = None,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    *,
    group: int = 32,
    epsilon: float = 1e-5,
    order: str | bytes = "NCHW",
    **netdef: Any,
) -> Options:
    """The options for `brew.spatial_gn` and the `GroupNorm` operator."""
    where = "porting.caffe2.group_norm"
    _options.check_names(where, netdef, _NO_EFFECT)
    _options.count_axes(where, "dim_in", dim_in)
    initial = _options.module_options(scale=init_scale, bias=init_bias)
    return {"num_groups": group, "epsilon": epsilon} | _layout(where, order) | initial


def instance_norm(
    dim_in: int | None = None, order: str | bytes = "NCHW", *, epsilon: float = 1e-5, **netdef: Any
) -> Options:
    """The options for `brew.instance_norm` and the `InstanceNorm` operator."""
    where = "porting.caffe2.instance_norm"
    _options.check_names(where, netdef, _NO_EFFECT)
    _options.count_axes(where, "dim_in", dim_in)
    return {"epsilon": epsilon} | _layout(where, order)


def local_response_norm(
    size: int,
    alpha: float,
    beta: float,
    bias: float = 1.0,
    order: str | bytes = "NCHW",
    **netdef: Any,
) -> Options:
    """The options for the `LRN` operator, which divides `alpha` by an odd `size`."""
    where = "porting.caffe2.local_response_norm"
    _options.check_names(where, netdef, _NO_EFFECT)
    window = _options.averaged_window(where, size, alpha, beta, bias)
    if size % 2 == 0:
        raise ValueError(f"{where}: size is {size}, but Caffe2 defines only odd windows.")
    return window | _layout(where, order)


def variables(
    weights: Any,
    prefix: str = "",
    *,
    shape: int | Sequence[int] | None = None,
    ignore: str | Sequence[str] = (),
) -> Variables:
    """One layer's blobs, as `porting.torch.variables` returns them.

    The blob `running_inv_var`, or `riv`, holds the variance and not its inverse.

    Args:
        weights: A mapping from blob names to arrays.
        prefix: The layer's name. `"bn"` finds `bn/scale`, `bn/bias`, `bn/running_mean` and
            `bn/running_inv_var`, or `brew`'s `bn_s`, `bn_b`, `bn_rm` and `bn_riv`.
        shape: As for `porting.torch.variables`.
        ignore: Likewise.
    """
    where = "porting.caffe2.variables"
    names = ("scale", "bias", "running_mean", "running_inv_var")
    namings = [
        Naming.under(prefix, "_", "s", "b", "rm", "riv"),
        Naming.under(prefix, "/", *names),
        Naming.under(prefix, "_", *names),
    ]
    tensors = _checkpoint.open_tensors(where, weights)
    naming = _checkpoint.find_layer(where, tensors, namings, spare=_SPARE_BLOBS, ignore=ignore)
    return _checkpoint.read_layer(where, tensors, naming, shape)


def _layout(where: str, order: str | bytes) -> Options:
    name = order.decode(errors="replace") if isinstance(order, bytes) else order
    if name not in ("NCHW", "NHWC"):
        raise ValueError(f"{where}: order is {order!r}, but must be 'NCHW' or 'NHWC'.")
    return {"axis": 1 if name == "NCHW" else -1}
