"""PyTorch's weight norm and spectral norm, as the options and variables of our wrappers."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnorm.porting import _checkpoint, _tensors
from jaxnorm.porting._options import Options

_WHERE = "porting.torch.wrapper"
_NEW = "parametrizations.weight."

# For each spelling: the keys of the kernel, of the wrapper's own array, and of what we don't need.
_SPELLINGS = {
    ("weight_v", "weight_g"): "weight",
    (f"{_NEW}original1", f"{_NEW}original0"): "weight",
    ("weight_orig", "weight_u", "weight_v"): "spectral",
    (f"{_NEW}original", f"{_NEW}0._u", f"{_NEW}0._v"): "spectral",
}


def wrapper(
    weights: Any, prefix: str = "", *, transposed: bool = False
) -> tuple[Options, dict[str, Any]]:
    """A linear or convolutional layer under weight or spectral norm, from a state dict.

    The keys tell which wrapper it is. Both `torch.nn.utils.weight_norm` and
    `torch.nn.utils.parametrizations.weight_norm` are read, and so for `spectral_norm`.

    Args:
        weights: A mapping from names to PyTorch, NumPy or JAX arrays, or an open safetensors file.
        prefix: The layer's name, such as `"ups.0"`. Empty for a layer saved alone.
        transposed: Whether it is a transposed convolution, which the keys do not tell. The result
            then suits `ConvTranspose(transpose_kernel=True)`.

    Returns:
        The options for `WeightNorm(layer, **options)` or `SpectralNorm(layer, **options)`, and
        that wrapper's linen variables, with the kernel in Flax's layout. Only spectral norm has
        `"batch_stats"`. An NNX wrapper takes them by `nnx.update(wrapper, *variables.values())`.

    Raises:
        KeyError: If the layer has neither wrapper, or lacks one of a wrapper's arrays.
        ValueError: If the shapes disagree, or a key under the prefix is unknown.

    Example:
        ```python
        import numpy as np
        from flax import linen as nn
        from jaxnorm import linen, porting

        weights = {"out.weight_v": np.ones((2, 4)), "out.weight_g": np.full((2, 1), 3.0)}
        options, variables = porting.torch.wrapper(weights, "out")
        layer = linen.WeightNorm(nn.Dense(2, use_bias=False), **options)
        assert np.allclose(layer.apply(variables, np.ones(4)), 6)
        ```
    """
    tensors = _checkpoint.open_tensors(_WHERE, weights)
    start = _checkpoint.Naming.under(prefix, ".").start
    spelling = _find_spelling(tensors, start)
    weight_key, own_key = (start + name for name in spelling[:2])
    weight, own = (_tensors.widened(_WHERE, key, tensors[key]) for key in (weight_key, own_key))
    if weight.ndim < 2 + transposed:
        kind = "a transposed convolution" if transposed else "a linear or convolutional layer"
        raise ValueError(f"{_WHERE}: {weight_key!r} has shape {weight.shape}, so it is not {kind}.")
    # (out, in, *size) becomes (*size, in, out). A transposed layer has in and out swapped in both.
    order = [*range(2, weight.ndim), 1, 0]
    layer, outputs = {"kernel": jnp.asarray(weight.transpose(order))}, int(transposed)

    def check_outputs(key: str, array: np.ndarray) -> None:
        if array.shape != (weight.shape[outputs],):
            raise ValueError(
                f"{_WHERE}: {key!r} has shape {array.shape}, but {weight_key!r} of shape "
                f"{weight.shape} has {weight.shape[outputs]} output features with "
                f"transposed={transposed}. Pass transposed=True for a transposed convolution only."
            )

    if (bias_key := start + "bias") in set(tensors.keys()):
        bias = _tensors.widened(_WHERE, bias_key, tensors[bias_key])
        check_outputs(bias_key, bias)
        layer["bias"] = jnp.asarray(bias)
    if _SPELLINGS[spelling] == "spectral":
        check_outputs(own_key, own)
        stats = {"u": jnp.asarray(own[None]), "sigma": jnp.ones((), jnp.asarray(own).dtype)}
        named = {f"layer_instance/kernel/{name}": array for name, array in stats.items()}
        variables = {"params": {"layer_instance": layer}, "batch_stats": named}
        return {"feature_axes": -1 - outputs}, variables
    dim = _scaled_dim(own_key, own, weight)
    scale = jnp.asarray(own.reshape(() if dim is None else -1))
    axis = None if dim is None else order.index(dim) - weight.ndim
    parameters = {"layer_instance/kernel/scale": scale, "layer_instance": layer}
    return {"feature_axes": axis, "epsilon": 0.0}, {"params": parameters}


def _find_spelling(tensors: _checkpoint.Tensors, start: str) -> tuple[str, ...]:
    present = set(map(str, tensors.keys()))
    names = {key.removeprefix(start) for key in present if key.startswith(start)}
    spelling = max(_SPELLINGS, key=lambda keys: len(names.intersection(keys)))
    if names.isdisjoint(spelling):
        wanted = [start + keys[1] for keys in _SPELLINGS]
        listing = _checkpoint.listing(present, wanted[0])
        raise KeyError(f"{_WHERE}: weights has none of {wanted}. {listing}")
    _checkpoint.require(_WHERE, tensors, [start + name for name in spelling[:2]])
    # Old versions of PyTorch also saved the normalized weight.
    if unknown := sorted(start + name for name in names - {*spelling, "bias", "weight"}):
        raise ValueError(
            f"{_WHERE}: the layer has keys that we do not know, {unknown[:12]}. Only a layer with "
            "one wrapper, around its weight, can be ported."
        )
    return spelling


def _scaled_dim(key: str, scale: np.ndarray, weight: np.ndarray) -> int | None:
    """PyTorch's `dim`: the one axis on which the scale has the weight's size."""
    if scale.ndim == 0:
        return None
    for dim in range(weight.ndim):
        if scale.shape == tuple(n if axis == dim else 1 for axis, n in enumerate(weight.shape)):
            return dim
    raise ValueError(
        f"{_WHERE}: {key!r} has shape {scale.shape}, but must have the size of the weight "
        f"{weight.shape} on one axis, and size 1 on the others."
    )
