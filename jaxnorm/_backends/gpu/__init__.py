"""Fused layer and RMS norm for NVIDIA GPUs. Pallas is imported only when a kernel is traced."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.contract import Kernel, Refusal, Support
from jaxnorm._backends.gpu import card
from jaxnorm._backends.gpu.tiles import MAX_WIDTH, Tiles
from jaxnorm._backends.operations import BACKWARD, FORWARD, PARAMETER, STATISTIC, Call
from jaxnorm._backends.spec import Arrays, Shape, Spec

SUPPORT = Support(
    name="GPU kernels",
    operations=(FORWARD, BACKWARD),
    optional_operands=("residual", "dtotal", "scale", "bias"),
    activations=(None,),
    dtypes=("float32", "bfloat16", "float16"),
    policies=("layer", "joined", "exact", "floored"),
)
_UNTIMED = "the GPU kernels have not been timed on a card, so they need use_backend('gpu')"


def missing_device(platform: str) -> str | None:
    return None if platform == "cuda" else "an NVIDIA GPU"


def _too_old() -> str | None:
    if jax.__version_info__ < (0, 11, 2):
        return f"the GPU kernels need jax 0.11.2 or later, and this is {jax.__version__}"
    capability = card.compute_capability()
    if (major := capability.partition(".")[0]).isdigit() and int(major) < 9:
        return f"the GPU kernels need compute capability 9.0, and this card has {capability}"
    return None


def why_unavailable() -> str | None:
    """On the default device. It compiles nothing."""
    if jax.default_backend() != "gpu" or not card.compute_capability()[0].isdigit():  # AMD: "gfx"
        return "it needs an NVIDIA GPU"
    return _too_old()


def select(call: Call) -> Kernel | Refusal:
    if reason := _too_old():
        return Refusal(reason)
    if not isinstance(call.spec, Spec) or not _is_by_rows(call.spec, call.x.shape):
        return Refusal("the GPU kernels cover only layer and RMS norm over the last axes")
    if refusal := SUPPORT.refusal(call):
        return refusal
    tiles = Tiles.of(call)
    if not 2 <= tiles.width <= MAX_WIDTH:
        return Refusal(f"the GPU kernels take rows of 2 to {MAX_WIDTH} values, not {tiles.width}")
    if tiles.members * tiles.rows >= 2**31 - tiles.height:
        return Refusal("the GPU kernels count rows in 32 bits")
    if tiles.shared_bytes(sums=2) > card.shared_memory():
        return Refusal(f"this card has too little shared memory for rows of {tiles.width} values")
    if tiles.members > 1 and tiles.rows < tiles.height:
        return Refusal(f"the GPU kernels need {tiles.height} rows of this width for each scale")
    return Kernel(partial(_run, call, tiles), _UNTIMED)


def _is_by_rows(spec: Spec, shape: Shape) -> bool:
    """Whether the axes are: those of members, then rows, then features that are all reduced."""
    rows = len(shape) - len(spec.reduced)
    is_member = [axis in spec.features for axis in range(rows) if shape[axis] != 1]
    last = tuple(range(rows, len(shape)))
    is_in_order = is_member == sorted(is_member, reverse=True)
    return bool(last) and spec.reduced == spec.features[-len(last) :] == last and is_in_order


def _run(call: Call[Spec], tiles: Tiles, operands: Arrays) -> Arrays:
    """Calls a kernel, with its operands and results reshaped to and from those of `Tiles`."""
    from jaxnorm._backends.gpu import kernels

    spec = call.spec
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
