"""Fused layer and RMS norm for NVIDIA GPUs. Pallas is imported only when a kernel is traced."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.contract import Kernel, Refusal, Support
from jaxnorm._backends.gpu.tiles import MAX_WIDTH, Tiles
from jaxnorm._backends.operations import BACKWARD, FORWARD, PARAMETER, STATISTIC, Call
from jaxnorm._backends.spec import Arrays, Spec

SUPPORT = Support(
    name="GPU kernels",
    operations=(FORWARD, BACKWARD),
    optional_operands=("residual", "dtotal", "scale", "bias"),
    activations=(None,),
    dtypes=("float32", "bfloat16", "float16"),
)
_UNTIMED = "the GPU kernels have not been timed on a card, so they need use_backend('gpu')"


def missing_device(platform: str) -> str | None:
    return None if platform == "cuda" else "an NVIDIA GPU"


def _compute_capability() -> str:
    """Empty on a machine without a card, which can still lower a program for one."""
    device = jax.local_devices()[0]
    try:
        return device.compute_capability
    except AttributeError:
        if device.platform == "gpu":
            raise
        return ""


def select(call: Call) -> Kernel | Refusal:
    if jax.__version_info__ < (0, 11, 2):
        return Refusal(f"the GPU kernels need jax 0.11.2 or later, and this is {jax.__version__}")
    capability = _compute_capability()
    if (major := capability.partition(".")[0]).isdigit() and int(major) < 9:
        return Refusal(
            f"the GPU kernels need compute capability 9.0, and this card has {capability}"
        )
    if not isinstance(call.spec, Spec) or not _is_by_rows(call.spec, call.x.ndim):
        return Refusal("the GPU kernels cover only layer and RMS norm over the last axes")
    if refusal := SUPPORT.refusal(call):
        return refusal
    tiles = Tiles.of(call.spec, call.x.shape)
    if not 2 <= tiles.width <= MAX_WIDTH:
        return Refusal(f"the GPU kernels take rows of 2 to {MAX_WIDTH} values, not {tiles.width}")
    if tiles.members * tiles.rows >= 2**31 - tiles.height:
        return Refusal("the GPU kernels count rows in 32 bits")
    if tiles.members > 1 and tiles.rows < tiles.height:
        return Refusal(f"the GPU kernels need {tiles.height} rows of this width for each scale")
    return Kernel(partial(_run, call, tiles), _UNTIMED)


def _is_by_rows(spec: Spec, rank: int) -> bool:
    """Whether the axes are: those of `vmap`, then rows, then features that are all reduced."""
    last = range(rank - len(spec.reduced), rank)
    mapped = range(len(spec.features) - len(spec.reduced))
    return bool(last) and spec.reduced == (*last,) and spec.features == (*mapped, *last)


def _run(call: Call, tiles: Tiles, operands: Arrays) -> Arrays:
    """Calls a kernel, with its operands and results reshaped to and from those of `Tiles`."""
    from jaxnorm._backends.gpu import kernels

    spec = call.spec
    assert isinstance(spec, Spec)
    # Too few rows for one tile are filled up. A row with a cotangent of zero adds no gradient.
    filled = replace(tiles, rows=max(tiles.rows, tiles.height))

    def pack(name: str, array: Array) -> Array:
        role = call.op.operands[name]
        if role is PARAMETER:
            return jnp.broadcast_to(array, spec.params_shape(call.x.shape)).reshape(-1, tiles.width)
        array = array.reshape(tiles.members, tiles.rows, -1)
        padding = ((0, 0), (0, filled.rows - tiles.rows), (0, 0))
        array = jnp.pad(array, padding, constant_values=int(role is STATISTIC))
        return array[..., 0] if role is STATISTIC else array

    def unpack(name: str, results: Arrays) -> Array:
        like = call.result_type(name)
        if name == "mean" and not spec.center:
            return jnp.zeros(like.shape, like.dtype)
        is_parameter = call.op.results[name] is PARAMETER
        return (results[name] if is_parameter else results[name][:, : tiles.rows]).reshape(
            like.shape
        )

    launch = {FORWARD: kernels.forward, BACKWARD: kernels.backward}[call.op]
    packed = {name: pack(name, array) for name, array in operands.items()}
    results = launch(spec, filled, call.results, packed)
    return {name: unpack(name, results) for name in call.results}
