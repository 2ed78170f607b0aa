"""The layers of Keras 3, whose `axis` means what ours does.

Each function takes the constructor's arguments, or `**layer.get_config()`. An initializer is one
of Keras's constant ones, a number, an array or a JAX initializer. Regularizers and constraints
belong to the loss and the optimizer in JAX, so they must be `None`. Keras's masks lack the last
axis, so pass `mask[..., None]`. A mixed dtype policy sets only the dtype of the result.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from jaxnorm._core.checks import check_constant
from jaxnorm.porting import _checkpoint, _keras_config, _keras_weights, _options
from jaxnorm.porting._checkpoint import Variables
from jaxnorm.porting._options import Options

__all__ = ["batch_norm", "batch_renorm", "group_norm", "layer_norm", "rms_norm", "variables"]


def batch_norm(
    axis: int = -1,
    momentum: float = 0.99,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    beta_initializer: Any = "zeros",
    gamma_initializer: Any = "ones",
    moving_mean_initializer: Any = "zeros",
    moving_variance_initializer: Any = "ones",
    *,
    renorm: bool = False,
    renorm_clipping: Mapping[str, float | None] | None = None,
    renorm_momentum: float = 0.99,
    synchronized: bool = False,
    trainable: bool = True,
    **config: Any,
) -> Options:
    """The options for `BatchNormalization`, whose running variance is biased.

    With `renorm=True` they are for our `BatchRenorm`; see `batch_renorm`. `trainable=False`
    becomes the module's `frozen=True`, which leaves the parameters to your optimizer's mask.
    `synchronized` adds nothing: under `jit` our statistics span a sharded batch, and under
    `shard_map` or `pmap` you add `axis_name`. To go on training from tf.keras 2's fused batch norm,
    set `unbiased=True`.
    """
    where = "porting.keras.batch_norm"
    options = {"axis": _hashable(axis), "momentum": momentum, "epsilon": epsilon, "unbiased": False}
    if renorm:
        options |= _renorm_limits(renorm_clipping)
    if not trainable:
        options["frozen"] = True
    initial = partial(_keras_config.initial_value, where)
    options |= _options.module_options(
        scale,
        center,
        scale=initial("gamma_initializer", gamma_initializer),
        bias=initial("beta_initializer", beta_initializer),
        mean=initial("moving_mean_initializer", moving_mean_initializer),
        var=initial("moving_variance_initializer", moving_variance_initializer),
    )
    return options | _keras_config.common_options(where, config)


def batch_renorm(
    *args: Any,
    renorm_clipping: Mapping[str, float | None] | None = None,
    renorm: bool = True,
    **kwargs: Any,
) -> Options:
    """The options for `BatchNormalization(renorm=True)`.

    Evaluation is the same. Training differs after the first step: Keras averages deviations, in
    a second set of statistics with its own `renorm_momentum`, and we average variances.

    Args:
        *args: Those of `batch_norm`.
        renorm_clipping: The limits `rmax`, `rmin` and `dmax`. A missing one means no limit.
        renorm: If false, the limits are 1 and 0, which is batch norm.
        **kwargs: Those of `batch_norm`.

    Raises:
        ValueError: Unless `rmin` is `1 / rmax`, as it is in our layer.
    """
    limits = _renorm_limits(renorm_clipping) if renorm else {"rmax": 1.0, "dmax": 0.0}
    return batch_norm(*args, **kwargs) | limits


def layer_norm(
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    beta_initializer: Any = "zeros",
    gamma_initializer: Any = "ones",
    *,
    rms_scaling: bool = False,
    **config: Any,
) -> Options:
    """The options for `LayerNormalization`.

    Raises:
        ValueError: If `rms_scaling` is true. Despite its name, that is not RMS norm.
    """
    where = "porting.keras.layer_norm"
    if rms_scaling:
        raise ValueError(
            f"{where}: rms_scaling=True divides x by its deviation without centring it, which "
            "none of our layers does. Write x * gamma / sqrt(x.var(axis, keepdims=True) + epsilon)."
        )
    module = _affine(where, scale, center, gamma_initializer, beta_initializer)
    options = {"axis": _hashable(axis), "epsilon": epsilon} | module
    return options | _keras_config.common_options(where, config)


def rms_norm(axis: int | Sequence[int] = -1, epsilon: float = 1e-6, **config: Any) -> Options:
    """The options for `RMSNormalization`, whose scale spans the last axes whatever `axis` is."""
    axes = sorted(axis) if isinstance(axis, Sequence) else [axis]
    options: Options = {"axis": _hashable(axis), "epsilon": epsilon}
    if axes != (last := list(range(-len(axes), 0))):
        options |= {"axis": tuple(last), "reduction_axes": _hashable(axis)}
    return options | _keras_config.common_options("porting.keras.rms_norm", config)


def group_norm(
    groups: int = 32,
    axis: int = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    beta_initializer: Any = "zeros",
    gamma_initializer: Any = "ones",
    **config: Any,
) -> Options:
    """The options for `GroupNormalization`.

    `groups=-1`, a group for each channel, suits only the module. The function for that is
    `instance_norm`.
    """
    where = "porting.keras.group_norm"
    count = {"num_groups": None, "group_size": 1} if groups == -1 else {"num_groups": groups}
    module = _affine(where, scale, center, gamma_initializer, beta_initializer)
    options = {"axis": _hashable(axis), "epsilon": epsilon} | count | module
    return options | _keras_config.common_options(where, config)


def variables(
    weights: Any,
    prefix: str = "",
    *,
    center: bool | None = None,
    scale: bool | None = None,
    shape: int | Sequence[int] | None = None,
    ignore: str | Sequence[str] = (),
) -> Variables:
    """One layer of a model, as `porting.torch.variables` returns it.

    Pass the layer where you have it. Paths repeat when sub-models reuse a name, and a dict made
    from them keeps only the last such layer.

    Args:
        weights: A layer, its `weights` or its `get_weights()`. Or a model, an open `.weights.h5`
            file or arrays by path, with a `prefix`. Keras 2's names, which end in `:0`, work too.
        prefix: The layer's path, such as `"layers/batch_normalization"`. In an open file, the
            layer's name will do if no other has it.
        center: The layer's argument. It matters only where the arrays are numbered, as in a
            `.weights.h5` file, and their number does not say which is which.
        scale: Likewise.
        shape: As for `porting.torch.variables`.
        ignore: Likewise.

    Raises:
        ValueError: If several layers fit `prefix`, or several layouts fit the numbered arrays.
    """
    where = "porting.keras.variables"
    if getattr(weights, "built", False) and not weights.weights:
        return {}
    tensors, naming = _keras_weights.find_layer(
        where, weights, prefix, center=center, scale=scale, ignore=ignore
    )
    return _checkpoint.read_layer(where, tensors, naming, shape)


def _affine(where: str, scale: bool, center: bool, gamma: Any, beta: Any) -> Options:
    return _options.module_options(
        scale,
        center,
        scale=_keras_config.initial_value(where, "gamma_initializer", gamma),
        bias=_keras_config.initial_value(where, "beta_initializer", beta),
    )


def _renorm_limits(clipping: Mapping[str, float | None] | None) -> Options:
    where = "porting.keras.batch_renorm"
    given = {name: limit for name, limit in (clipping or {}).items() if limit is not None}
    limits = {"rmax": math.inf, "rmin": 0.0, "dmax": math.inf} | given
    rmax, rmin = check_constant(where, "rmax", limits["rmax"], low=1, finite=False), limits["rmin"]
    if len(limits) > 3 or not math.isclose(rmin, 1 / rmax, rel_tol=1e-6):
        raise ValueError(
            f"{where}: renorm_clipping is {clipping}, but may hold only rmax, rmin and dmax, and "
            f"rmin must be 1 / rmax = {1 / rmax}. Evaluation does not use the limits, so for that "
            "alone pass renorm_clipping=None."
        )
    return {"rmax": rmax, "dmax": limits["dmax"]}


def _hashable(axis: int | Sequence[int]) -> int | tuple[int, ...]:
    return tuple(axis) if isinstance(axis, Sequence) else axis
