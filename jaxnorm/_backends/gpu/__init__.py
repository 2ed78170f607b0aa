"""Fused layer and RMS norm for NVIDIA GPUs. Pallas is imported only when a kernel is traced."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.gpu.interpreter import interpreting, without_effects
from jaxnorm._backends.gpu.tiles import MAX_WIDTH, Tiles
from jaxnorm._backends.spec import Spec, WindowSpec

_DTYPES = ("float32", "bfloat16", "float16")


def refusal(op: str, spec: Spec | WindowSpec, operands: Mapping[str, Any]) -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"the GPU kernels need jax 0.11.2 or later, and this is {jax.__version__}"
    capability = getattr(jax.local_devices()[0], "compute_capability", "")
    if (major := capability.partition(".")[0]).isdigit() and int(major) < 9:
        return f"the GPU kernels need compute capability 9.0, and this card has {capability}"
    x = operands["x"]
    if isinstance(spec, WindowSpec) or spec.activation or not _is_by_rows(spec, x.ndim):
        return "the GPU kernels cover only layer and RMS norm over the last axes"
    if op not in ("forward", "backward"):
        return "the GPU kernels do not share statistics between shards"
    if "mask" in operands:
        return "the GPU kernels take no mask"
    for dtype in (x.dtype, spec.dtype):
        if dtype.name not in _DTYPES:
            return f"the GPU kernels take {', '.join(_DTYPES)}, but not {dtype.name}"
    tiles = Tiles.of(spec, x.shape)
    if not 2 <= tiles.width <= MAX_WIDTH:
        return f"the GPU kernels take rows of 2 to {MAX_WIDTH} values, not {tiles.width}"
    if tiles.problems * tiles.rows >= 2**31 - tiles.height:
        return "the GPU kernels count rows in 32 bits"
    if tiles.problems > 1 and tiles.rows < tiles.height:
        return f"the GPU kernels need {tiles.height} rows of this width in each mapped example"
    return None


def objection(op: str, spec: Spec | WindowSpec, operands: Mapping[str, Any]) -> str | None:
    return "the GPU kernels have not been timed on a card, so they need use_backend('gpu')"


def _is_by_rows(spec: Spec, rank: int) -> bool:
    """Whether the axes are: those of `vmap`, then rows, then features that are all reduced."""
    last = range(rank - len(spec.reduced), rank)
    mapped = range(len(spec.features) - len(spec.reduced))
    return bool(last) and spec.reduced == (*last,) and spec.features == (*mapped, *last)


def _run(op: str, spec: Spec, **operands: Array | None) -> dict[str, Array]:
    """Calls a kernel, with its operands and results reshaped to and from those of `Tiles`."""
    from jaxnorm._backends.gpu import kernels

    given = {name: value for name, value in operands.items() if value is not None}
    shape = given["x"].shape
    tiles = Tiles.of(spec, shape)
    # Too few rows for one tile are filled up. A row with a cotangent of zero adds no gradient.
    filled = replace(tiles, rows=max(tiles.rows, tiles.height))

    def pack(name: str, array: Array) -> Array:
        if name in ("scale", "bias"):
            return jnp.broadcast_to(array, spec.params_shape(shape)).reshape(-1, tiles.width)
        array = array.reshape(tiles.problems, tiles.rows, -1)
        padding = ((0, 0), (0, filled.rows - tiles.rows), (0, 0))
        array = jnp.pad(array, padding, constant_values=int(name == "var"))
        return array[..., 0] if name in ("mean", "var") else array

    def unpack(name: str, array: Array) -> Array:
        if name in ("dscale", "dbias"):
            return array.reshape(spec.params_shape(shape))
        target = spec.stats_shape(shape) if name in ("mean", "var") else shape
        return array[:, : tiles.rows].reshape(target)

    kernel = partial(getattr(kernels, op), spec, filled)
    packed = {name: pack(name, array) for name, array in given.items()}
    results = without_effects(kernel, packed) if interpreting() else kernel(packed)
    return {name: unpack(name, array) for name, array in results.items()}


def forward(
    spec: Spec,
    x: Array,
    residual: Array | None = None,
    scale: Array | None = None,
    bias: Array | None = None,
) -> tuple[Array, ...]:
    """As `xla.forward`."""
    results = _run("forward", spec, x=x, residual=residual, scale=scale, bias=bias)
    results.setdefault("mean", jnp.zeros_like(results["var"]))
    return tuple(results[name] for name in ("y", "mean", "var", "total") if name in results)


def backward(
    spec: Spec,
    x: Array,
    dy: Array,
    mean: Array,
    var: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    dtotal: Array | None = None,
) -> tuple[Array, Array, Array]:
    """As `xla.backward`, except that an absent parameter's gradient is zero."""
    parameters = {"scale": scale, "bias": bias}
    results = _run("backward", spec, x=x, dy=dy, mean=mean, var=var, dtotal=dtotal, **parameters)
    absent = jnp.zeros(spec.params_shape(x.shape), jnp.float32)
    return results["dx"], results.get("dscale", absent), results.get("dbias", absent)
