"""Counts the GPU memory traffic of whole training steps with and without `fuse`, with no GPU.

It compiles for an H100, as gpu_passes.py does. Matrix products and convolutions count too.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import gpu_passes
import jax
import jax.numpy as jnp
from hlo_traffic import bytes_moved
from jax import Array

import jaxnorm


def resnet_blocks(x: Array) -> Array:
    def unit(x: Array) -> Array:
        x = nn.Conv(x.shape[-1], (3, 3), use_bias=False, dtype=x.dtype)(x)
        return nn.BatchNorm(False, dtype=x.dtype)(x)

    for _ in range(2):
        x = nn.relu(x + unit(nn.relu(unit(x))))
    return x


def unet_blocks(x: Array) -> Array:
    def unit(x: Array) -> Array:
        return nn.Conv(x.shape[-1], (3, 3), dtype=x.dtype)(nn.silu(nn.GroupNorm(dtype=x.dtype)(x)))

    for _ in range(2):
        x += unit(unit(x))
    return x


def mlp(x: Array) -> Array:
    hidden = nn.gelu(nn.Dense(4 * x.shape[-1], dtype=x.dtype)(x))
    return nn.Dense(x.shape[-1], dtype=x.dtype)(hidden)


def blocks_of(block: Callable[[Array, Callable[[Array], Array]], Array], norm: Any) -> Any:
    def model(x: Array) -> Array:
        for _ in range(2):
            x = block(x, lambda x: norm(dtype=x.dtype)(x))
        return x

    return model


ROWS = (32, 512, 1024)
MODELS = {
    "ResNet blocks": (resnet_blocks, (256, 56, 56, 64)),
    "U-Net blocks": (unet_blocks, (32, 64, 64, 320)),
    "Layer norm before an MLP": (blocks_of(lambda x, norm: x + mlp(norm(x)), nn.LayerNorm), ROWS),
    "Layer norm after an MLP": (blocks_of(lambda x, norm: norm(x + mlp(x)), nn.LayerNorm), ROWS),
    "RMS norm before an MLP": (blocks_of(lambda x, norm: x + mlp(norm(x)), nn.RMSNorm), ROWS),
    "RMS norms around an MLP": (
        blocks_of(lambda x, norm: x + norm(mlp(norm(x))), nn.RMSNorm),
        ROWS,
    ),
}


class Module(nn.Module):
    function: Callable[[Array], Array]

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self.function(x)


def count_passes(name: str, dtype: str, card: jax.Device, *, fused: bool) -> float:
    """In units of the input's size, for the gradients of the parameters and of the input."""
    function, shape = MODELS[name]
    model, x = Module(function), jax.ShapeDtypeStruct(shape, dtype)

    def loss(params: Any, x: Array, state: Any) -> Any:
        y, state = model.apply({"params": params, **state}, x, mutable="batch_stats")
        return jnp.mean(jnp.square(y.astype("float32"))), state

    state = jax.eval_shape(model.init, jax.random.key(0), x)
    sharding = jax.sharding.make_single_device_sharding(card)
    arguments = jax.tree.map(lambda a: a.update(sharding=sharding), (state.pop("params"), x, state))
    step = jax.value_and_grad(jaxnorm.fuse(loss) if fused else loss, (0, 1), has_aux=True)
    program = jax.jit(step).lower(*arguments).compile().as_text()
    return bytes_moved(program) / (math.prod(shape) * jnp.dtype(dtype).itemsize)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    dtype, card = parser.parse_args().dtype, gpu_passes.open_card()
    print("| Model | Shape | Flax | With fuse |\n|---|---|--:|--:|")
    for name, (_, shape) in MODELS.items():
        passes = (count_passes(name, dtype, card, fused=fused) for fused in (False, True))
        print(f"| {name} | {shape} |", " | ".join(f"{n:.1f}" for n in passes), "|", flush=True)


if __name__ == "__main__":
    main()
