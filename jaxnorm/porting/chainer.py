"""The links of Chainer 7.8, and its local response normalization.

Chainer's features start at axis 1. Unless you pass its `axis`, add our `axis=1` if you keep that
layout, or `axis=(1, 2)` for a `size` of two axes. Each `initial_*` argument is a number, an array
or a JAX initializer.
"""

from collections.abc import Sequence
from typing import Any

from jaxnorm._core.checks import check_integer
from jaxnorm.porting import _checkpoint, _options
from jaxnorm.porting._checkpoint import CountFor, Naming, Variables
from jaxnorm.porting._options import Options

__all__ = [
    "batch_norm",
    "batch_renorm",
    "group_norm",
    "layer_norm",
    "local_response_norm",
    "variables",
]


def batch_norm(
    size: int | Sequence[int] | None = None,
    decay: float = 0.9,
    eps: float = 2e-5,
    dtype: Any = None,
    use_gamma: bool = True,
    use_beta: bool = True,
    initial_gamma: Any = None,
    initial_beta: Any = None,
    axis: int | Sequence[int] | None = None,
    initial_avg_mean: Any = None,
    initial_avg_var: Any = None,
) -> Options:
    """The options for `BatchNormalization`, whose running variance is unbiased.

    Chainer's `axis` names the reduced axes and ours the others, so converting it takes the rank
    of the input. That follows from `size`. Without `size`, the input is taken to have the lowest
    rank that leaves a feature axis: `(0, 2, 3)` gives 1 and `(0, 1, 2)` gives 3.
    """
    where = "porting.chainer.batch_norm"
    options: Options = {"momentum": decay, "epsilon": eps, "unbiased": True}
    count = _options.count_axes(where, "size", size)
    if axis is not None:
        options["axis"] = _feature_axes(axis, None if size is None else count)
    options |= _options.dtype_options(where, dtype)
    return options | _options.module_options(
        use_gamma,
        use_beta,
        scale=initial_gamma,
        bias=initial_beta,
        mean=initial_avg_mean,
        var=initial_avg_var,
    )


def batch_renorm(
    size: int | Sequence[int] | None = None,
    rmax: float = 1,
    dmax: float = 0,
    decay: float = 0.9,
    eps: float = 2e-5,
    dtype: Any = None,
    use_gamma: bool = True,
    use_beta: bool = True,
    initial_gamma: Any = None,
    initial_beta: Any = None,
    initial_avg_mean: Any = None,
    initial_avg_var: Any = None,
) -> Options:
    """The options for `BatchRenormalization`.

    `initial_avg_mean` and `initial_avg_var` set what their names say. Chainer 7.8 misplaces
    them: it drops the first and starts the mean at the second.
    """
    shared = {name: value for name, value in locals().items() if name not in ("rmax", "dmax")}
    return batch_norm(**shared) | {"rmax": rmax, "dmax": dmax}


def layer_norm(
    size: int | None = None,
    eps: float = 1e-6,
    initial_gamma: Any = None,
    initial_beta: Any = None,
) -> Options:
    """The options for `LayerNormalization`. For Chainer's function, pass its `eps=1e-5`."""
    _options.count_axes("porting.chainer.layer_norm", "size", size)
    return {"epsilon": eps} | _options.module_options(scale=initial_gamma, bias=initial_beta)


def group_norm(
    groups: int,
    size: int | None = None,
    eps: float = 1e-5,
    initial_gamma: Any = None,
    initial_beta: Any = None,
) -> Options:
    """The options for `GroupNormalization`."""
    _options.count_axes("porting.chainer.group_norm", "size", size)
    initial = _options.module_options(scale=initial_gamma, bias=initial_beta)
    return {"num_groups": groups, "epsilon": eps} | initial


def local_response_norm(
    n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75
) -> Options:
    """The options for `local_response_normalization`. An even `n` acts as on Chainer's CPU."""
    return {"size": n, "k": k, "alpha": alpha, "beta": beta}


def variables(
    weights: Any,
    prefix: str = "",
    *,
    count_for: CountFor | None = None,
    shape: int | Sequence[int] | None = None,
    ignore: str | Sequence[str] = (),
) -> Variables:
    """One link of a checkpoint, as `porting.torch.variables` returns it.

    Args:
        weights: What `numpy.load` gives for a file from `save_npz`, or `h5py.File` for one from
            `save_hdf5`.
        prefix: The link's path, such as `"block/0"`.
        count_for: Carries `N` over, so that `finetune=True` continues its average. It names who
            will read the count: `"linen"`, `"nnx"` or `"function"`.
        shape: As for `porting.torch.variables`.
        ignore: Likewise.
    """
    where = "porting.chainer.variables"
    names = ("gamma", "beta", "avg_mean", "avg_var")
    namings = [Naming.under(prefix, "/", *names)]
    namings.append(Naming.under(prefix.removeprefix("/"), "/", *names))  # as save_npz writes
    tensors = _checkpoint.open_tensors(where, weights)
    naming = _checkpoint.find_layer(where, tensors, namings, spare=["N"], ignore=ignore)
    layer = _checkpoint.read_layer(where, tensors, naming, shape)
    return _checkpoint.with_count(where, layer, tensors, naming.start + "N", count_for)


def _feature_axes(axis: int | Sequence[int], count: int | None) -> int | tuple[int, ...]:
    where = "porting.chainer.batch_norm"
    given = axis if isinstance(axis, Sequence) else [axis]
    reduced = {check_integer(where, "axis", value, low=0) for value in given}
    least_rank = max(reduced, default=0) + 1
    rank = max(least_rank, len(reduced) + 1) if count is None else len(reduced) + count
    if len(reduced) < len(given) or rank < least_rank:
        raise ValueError(
            f"{where}: axis is {axis}, but must name distinct axes of an input that has {rank} "
            "of them, counting those that size describes."
        )
    features = tuple(i for i in range(rank) if i not in reduced)
    return features[0] if len(features) == 1 else features
