"""The layers of Keras 3, whose `axis` means what ours does.

An initializer is `"zeros"`, `"ones"`, a number, an array or a JAX initializer. Regularizers and
constraints belong to the loss and the optimizer in JAX, so they are not accepted.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from jaxnorm._core.checks import check_constant
from jaxnorm.porting import _shared
from jaxnorm.porting._shared import Options, Variables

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
) -> Options:
    """The options for `BatchNormalization`, whose running variance is biased."""
    options = {"axis": axis, "momentum": momentum, "epsilon": epsilon, "unbiased": False}
    return options | _module_options(
        scale,
        center,
        scale=gamma_initializer,
        bias=beta_initializer,
        mean=moving_mean_initializer,
        var=moving_variance_initializer,
    )


def batch_renorm(
    *args: Any, renorm_clipping: Mapping[str, float] | None = None, **kwargs: Any
) -> Options:
    """The options for `BatchNormalization(renorm=True)`.

    Evaluation is the same. Training differs after the first step: Keras averages deviations, in
    a second set of statistics with its own `renorm_momentum`, and we average variances.

    Args:
        *args: Those of `batch_norm`.
        renorm_clipping: The limits `rmax`, `rmin` and `dmax`. One that is absent is open.
        **kwargs: Those of `batch_norm`.

    Raises:
        ValueError: Unless `rmin` is `1 / rmax`, as it is in our layer.
    """
    where = "porting.keras.batch_renorm"
    limits = {"rmax": math.inf, "rmin": 0.0, "dmax": math.inf, **(renorm_clipping or {})}
    rmax, rmin = check_constant(where, "rmax", limits["rmax"], low=1), limits["rmin"]
    if len(limits) > 3 or not math.isclose(rmin, 1 / rmax, rel_tol=1e-6):
        raise ValueError(
            f"{where}: renorm_clipping is {renorm_clipping}, but may hold only rmax, rmin and "
            f"dmax, and rmin must be 1 / rmax = {1 / rmax}."
        )
    return batch_norm(*args, **kwargs) | {"rmax": rmax, "dmax": limits["dmax"]}


def layer_norm(
    axis: int | Sequence[int] = -1,
    epsilon: float = 1e-3,
    center: bool = True,
    scale: bool = True,
    beta_initializer: Any = "zeros",
    gamma_initializer: Any = "ones",
) -> Options:
    """The options for `LayerNormalization`."""
    module = _module_options(scale, center, scale=gamma_initializer, bias=beta_initializer)
    return {"axis": _hashable(axis), "epsilon": epsilon} | module


def rms_norm(axis: int | Sequence[int] = -1, epsilon: float = 1e-6) -> Options:
    """The options for `RMSNormalization`."""
    return {"axis": _hashable(axis), "epsilon": epsilon}


def group_norm(groups: int = 32, *args: Any, **kwargs: Any) -> Options:
    """The options for `GroupNormalization`. The other arguments are those of `layer_norm`.

    `groups=-1`, a group for each channel, suits only the module. The function for that is
    `instance_norm`.
    """
    count = {"num_groups": None, "group_size": 1} if groups == -1 else {"num_groups": groups}
    return layer_norm(*args, **kwargs) | count


def variables(weights: Any, prefix: str = "") -> Variables:
    """One layer of a model, as `porting.torch.variables` returns it.

    Args:
        weights: Arrays by path: `{weight.path: weight for weight in model.weights}`. Keras 2's
            names, which end in `:0`, work too.
        prefix: The layer's path, such as `"sequential/batch_normalization"`.
    """
    names = ("beta", "moving_mean", "moving_variance")
    namings = [
        _shared.keys_under(prefix, "/", *(name + ending for name in (scale, *names)))
        for scale, ending in [("gamma", ""), ("gamma", ":0"), ("scale", "")]
    ]
    return _shared.read_layer("porting.keras.variables", weights, namings)


def _module_options(use_scale: bool, use_bias: bool, **initializers: Any) -> Options:
    constants = {"zeros": 0, "ones": 1}
    for name, value in initializers.items():
        is_text = isinstance(value, str)
        if is_text and value in constants:
            initializers[name] = constants[value]
        elif is_text or hasattr(value, "get_config"):
            raise ValueError(
                f"porting.keras: the initializer of the {name} is {value!r}, but must be 'zeros', "
                "'ones', a number, an array or a JAX initializer."
            )
    return _shared.module_options(use_scale, use_bias, **initializers)


def _hashable(axis: int | Sequence[int]) -> int | tuple[int, ...]:
    return tuple(axis) if isinstance(axis, Sequence) else axis
