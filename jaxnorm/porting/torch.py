"""The layers of `torch.nn`.

PyTorch's convolutional layers are channels-first and have no argument for it, so add `axis=1`
if you keep that layout. Sizes such as `num_features` are optional, and `device` is ignored.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxnorm._core.checks import check_scalar
from jaxnorm.porting import _checkpoint, _options
from jaxnorm.porting._checkpoint import CountFor, Naming, Variables
from jaxnorm.porting._options import Options
from jaxnorm.porting._torch_wrappers import wrapper

__all__ = [
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "rms_norm",
    "variables",
    "wrapper",
]


def batch_norm(
    num_features: int | None = None,
    eps: float = 1e-5,
    momentum: float | None = 0.1,
    affine: bool = True,
    track_running_stats: bool = True,
    device: Any = None,
    dtype: Any = None,
    *,
    bias: bool = True,
    process_group: Any = None,
) -> Options:
    """The options for `BatchNorm1d`, `BatchNorm2d`, `BatchNorm3d` or `SyncBatchNorm`.

    PyTorch's momentum weights the new value, and its running variance is unbiased.
    `momentum=None` is the plain average over batches in both libraries. To continue one, pass
    `count_for` to `variables`.

    Under `jit` our statistics span a sharded batch, as `SyncBatchNorm`'s do. Under `shard_map`
    or `pmap`, add `axis_name`.

    Raises:
        ValueError: If `track_running_stats` is false, which is an argument of the call here, or
            if there is a `process_group`.
    """
    where = "porting.torch.batch_norm"
    _options.count_axes(where, "num_features", num_features)
    if not track_running_stats:
        raise ValueError(
            f"{where}: track_running_stats=False has no matching option. Leave it out, and call "
            "the module with use_running_average=False and update_stats=False."
        )
    if process_group is not None:
        raise ValueError(
            f"{where}: process_group is {process_group!r}, but must be None. Leave it out, and "
            "give our layer axis_name, with the ranks of every group as axis_index_groups."
        )
    if momentum is not None:
        momentum = 1 - check_scalar(where, "momentum", momentum, 0, 1)
    options = {"momentum": momentum, "epsilon": eps, "unbiased": True}
    return options | _affine(where, affine, bias, dtype)


def layer_norm(
    normalized_shape: int | Sequence[int] | None = None,
    eps: float = 1e-5,
    elementwise_affine: bool = True,
    bias: bool = True,
    device: Any = None,
    dtype: Any = None,
) -> Options:
    """The options for `LayerNorm`. A `normalized_shape` of several axes sets `axis`."""
    where = "porting.torch.layer_norm"
    axis = _trailing_axes(where, normalized_shape)
    return {"epsilon": eps} | axis | _affine(where, elementwise_affine, bias, dtype)


def rms_norm(
    normalized_shape: int | Sequence[int] | None = None,
    eps: float | None = None,
    elementwise_affine: bool = True,
    device: Any = None,
    dtype: Any = None,
) -> Options:
    """The options for `RMSNorm`. A `normalized_shape` of several axes sets `axis`.

    `eps=None` is float32's machine epsilon, or float64's if that is the `dtype`.
    """
    where = "porting.torch.rms_norm"
    dtypes = _dtypes(where, dtype)
    if eps is None:
        is_double = dtypes.get("param_dtype") == np.float64
        eps = float(np.finfo("float64" if is_double else "float32").eps)
    axis = _trailing_axes(where, normalized_shape)
    return {"epsilon": eps} | axis | _options.module_options(elementwise_affine) | dtypes


def group_norm(
    num_groups: int,
    num_channels: int | None = None,
    eps: float = 1e-5,
    affine: bool = True,
    device: Any = None,
    dtype: Any = None,
    *,
    bias: bool = True,
) -> Options:
    """The options for `GroupNorm`."""
    where = "porting.torch.group_norm"
    _options.count_axes(where, "num_channels", num_channels)
    return {"num_groups": num_groups, "epsilon": eps} | _affine(where, affine, bias, dtype)


def instance_norm(
    num_features: int | None = None,
    eps: float = 1e-5,
    momentum: float = 0.1,
    affine: bool = False,
    track_running_stats: bool = False,
    device: Any = None,
    dtype: Any = None,
    *,
    bias: bool = True,
) -> Options:
    """The options for `InstanceNorm1d`, `InstanceNorm2d` or `InstanceNorm3d`.

    Raises:
        ValueError: If `track_running_stats` is true. Without it, `momentum` has no effect.
    """
    where = "porting.torch.instance_norm"
    _options.count_axes(where, "num_features", num_features)
    if track_running_stats:
        raise ValueError(
            f"{where}: track_running_stats=True is not supported, as our instance norm keeps no "
            "running statistics. In evaluation such a layer is batch norm: use batch_norm."
        )
    return {"epsilon": eps} | _affine(where, affine, bias, dtype)


def local_response_norm(
    size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Options:
    """The options for `LocalResponseNorm`.

    PyTorch divides `alpha` by `size`, and an even window has its extra channel before.
    """
    where = "porting.torch.local_response_norm"
    return _options.averaged_window(where, size, alpha, beta, k, extra_before=True)


def variables(
    weights: Any,
    prefix: str = "",
    *,
    count_for: CountFor | None = None,
    shape: int | Sequence[int] | None = None,
    ignore: str | Sequence[str] = (),
) -> Variables:
    """One norm layer of a state dict, as the variables of our linen module.

    Args:
        weights: A mapping from names to PyTorch, NumPy or JAX arrays, or an open safetensors file.
        prefix: The layer's name, such as `"layer1.0.bn1"`. Empty for a layer saved alone.
            Its parameters are `weight` and `bias`, or `gamma` and `beta` as in BERT.
        count_for: Carries `num_batches_tracked` over, so that `momentum=None` continues its
            average. It names who will read the count: `"linen"`, `"nnx"` or `"function"`.
        shape: The features' shape, if the arrays were saved with other axes of size 1.
        ignore: Patterns, such as `"act.*"`, for names under the prefix that you load yourself.

    Returns:
        `{"params": {"scale", "bias"}, "batch_stats": {"mean", "var"}}`, less what the layer
        lacks. The arrays are copies, in float32 or wider.

    Raises:
        KeyError: If the layer is not there, or has only one of its two running statistics.
        ValueError: If its arrays differ in shape, or a key under the prefix is unknown.

    Example:
        ```python
        import numpy as np
        from jaxnorm import porting

        weights = {"norm.weight": np.ones(8, np.float16), "head.weight": np.ones((2, 8))}
        assert porting.torch.variables(weights, "norm")["params"]["scale"].dtype == np.float32
        ```
    """
    where = "porting.torch.variables"
    namings = [
        Naming.under(prefix, ".", scale, bias, "running_mean", "running_var")
        for scale, bias in [("weight", "bias"), ("gamma", "beta")]
    ]
    tensors = _checkpoint.open_tensors(where, weights)
    counter = "num_batches_tracked"
    naming = _checkpoint.find_layer(where, tensors, namings, spare=[counter], ignore=ignore)
    layer = _checkpoint.read_layer(where, tensors, naming, shape)
    return _checkpoint.with_count(where, layer, tensors, naming.start + counter, count_for)


def _affine(where: str, affine: bool, bias: bool, dtype: Any) -> Options:
    return _options.module_options(affine, affine and bias) | _dtypes(where, dtype)


def _dtypes(where: str, dtype: Any) -> Options:
    if str(dtype).startswith("torch."):
        dtype = str(dtype).removeprefix("torch.")
    return _options.dtype_options(where, dtype)


def _trailing_axes(where: str, shape: int | Sequence[int] | None) -> Options:
    count = _options.count_axes(where, "normalized_shape", shape)
    return {"axis": tuple(range(-count, 0))} if count > 1 else {}
