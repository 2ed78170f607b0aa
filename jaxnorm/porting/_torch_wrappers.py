"""PyTorch's weight norm and spectral norm, as the options and variables of our wrappers."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxnorm._backends.spec import Shape
from jaxnorm.porting import _checkpoint, _tensors
from jaxnorm.porting._options import Options

_WHERE = "porting.torch.wrapper"
_NEW = "parametrizations.weight."

# For each spelling: the keys of the kernel and of the wrapper's own arrays. For spectral norm, also
# the order of its iteration.
_SPELLINGS = {
    ("weight_v", "weight_g"): None,
    (f"{_NEW}original1", f"{_NEW}original0"): None,
    ("weight_orig", "weight_u", "weight_v"): "vu",
    (f"{_NEW}original", f"{_NEW}0._u", f"{_NEW}0._v"): "uv",
}
_ROUNDING = 1e-6  # of a squared sine, between vectors that were stored in float32
_MOST_FREEDOM = 16  # in more dimensions, the chances would underflow
_UNLIKELY = 0.01


def wrapper(
    weights: Any, prefix: str = "", *, transposed: bool = False, dim: int | None = None
) -> tuple[Options, dict[str, Any]]:
    """A linear or convolutional layer under weight or spectral norm, from a state dict.

    The keys tell which wrapper it is. Both `torch.nn.utils.weight_norm` and
    `torch.nn.utils.parametrizations.weight_norm` are read, and so for `spectral_norm`.

    Args:
        weights: A mapping from names to PyTorch, NumPy or JAX arrays, or an open safetensors file.
        prefix: The layer's name, such as `"ups.0"`. Empty for a layer saved alone.
        transposed: Whether it is a transposed convolution, which the keys do not tell. The result
            then suits `ConvTranspose(transpose_kernel=True)`.
        dim: The `dim` that `spectral_norm` was given. It follows from the stored vectors, unless
            two axes have the same size and the layer has never run.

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

    if (bias_key := start + "bias") in set(tensors.keys()):
        layer["bias"] = jnp.asarray(_tensors.widened(_WHERE, bias_key, tensors[bias_key]))
        _check_bias(bias_key, layer["bias"].shape, weight.shape, transposed)
    if (iteration := _SPELLINGS[spelling]) is not None:
        v = _stored_v(tensors, start, spelling[2], weight, own, outputs if dim is None else dim)
        dim = _spectral_dim(own_key, weight, own, v, outputs, dim)
        # v has the other axes in PyTorch's order.
        v = np.expand_dims(v.reshape(np.delete(weight.shape, dim)), dim).transpose(order)
        stats = {"u": own[None], "v": v.reshape(1, -1), "sigma": np.ones((), own.dtype)}
        named = {f"layer_instance/kernel/{name}": jnp.asarray(a) for name, a in stats.items()}
        variables = {"params": {"layer_instance": layer}, "batch_stats": named}
        return {"feature_axes": order.index(dim) - weight.ndim, "order": iteration}, variables
    dim = _scaled_dim(own_key, own, weight)
    scale = jnp.asarray(own.reshape(() if dim is None else -1))
    axis = None if dim is None else order.index(dim) - weight.ndim
    parameters = {"layer_instance/kernel/scale": scale, "layer_instance": layer}
    return {"feature_axes": axis, "epsilon": 0.0}, {"params": parameters}


def _check_bias(key: str, shape: Shape, weight_shape: Shape, transposed: bool) -> None:
    outputs = weight_shape[transposed]
    if shape == (outputs,):
        return
    fix = "Pass transposed=True for a transposed convolution only."
    if transposed and len(shape) == 1 and shape[0] % outputs == 0:
        fix = (
            f"If it is a transposed convolution, it has groups={shape[0] // outputs}, which Flax's "
            f"ConvTranspose lacks: port each group as a layer of its own. {fix}"
        )
    raise ValueError(
        f"{_WHERE}: {key!r} has shape {shape}, but a weight of shape {weight_shape} has {outputs} "
        f"output features with transposed={transposed}. {fix}"
    )


def _matrix(weight: np.ndarray, dim: int) -> np.ndarray:
    return np.moveaxis(weight, dim, 0).reshape(weight.shape[dim], -1).astype(np.float64)


def _stored_v(
    tensors: _checkpoint.Tensors, start: str, name: str, weight: np.ndarray, u: np.ndarray, dim: int
) -> np.ndarray:
    """Before version 1.0, PyTorch stored the normalized weight in its place."""
    keys = set(tensors.keys())
    if start + name in keys or start + "weight" not in keys or u.shape != (weight.shape[dim],):
        _checkpoint.require(_WHERE, tensors, [start + name])
        return _tensors.widened(_WHERE, start + name, tensors[start + name])
    normalized = _tensors.widened(_WHERE, start + "weight", tensors[start + "weight"])
    sigma, v = np.sum(weight * normalized) / np.sum(normalized**2), u @ _matrix(weight, dim)
    return (v * sigma / (v @ v)).astype(u.dtype)


def _spectral_dim(
    key: str, weight: np.ndarray, u: np.ndarray, v: np.ndarray, usual: int, given: int | None
) -> int:
    """The axis that `u` spans. Among axes of one size, `u` and `v` fit only the right one."""
    dims = range(weight.ndim) if given is None else [range(weight.ndim)[given]]
    dims = [
        d for d in dims if u.shape == (weight.shape[d],) and v.shape == (weight.size // u.size,)
    ]
    if not dims:
        raise ValueError(
            f"{_WHERE}: {key!r} has shape {u.shape} and its v has {v.shape}, which do not fit a "
            f"weight of shape {weight.shape} with dim={given}."
        )

    def chance(dim: int) -> float:
        """About how likely a random vector is to lie as near to the other's image."""
        matrix, chances = _matrix(weight, dim), [1.0]
        for vector, image in ((u, matrix @ v), (v, u @ matrix)):
            if (length := np.linalg.norm(vector) * np.linalg.norm(image)) > 0:
                sine = np.sqrt(max(1 - max(vector @ image / length, 0) ** 2, _ROUNDING))
                chances.append(sine ** min(vector.size - 1, _MOST_FREEDOM))
        return min(chances)

    best = min(dims, key=chance)
    if usual in dims:
        return best if chance(best) < _UNLIKELY * chance(usual) else usual
    if sum(chance(dim) * _UNLIKELY <= chance(best) for dim in dims) > 1 and u.size > 1:
        raise ValueError(f"{_WHERE}: {key!r} fits the axes {dims}. Pass spectral_norm's dim.")
    return best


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
