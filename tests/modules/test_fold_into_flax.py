"""`fold_batch_norm` on Flax's linear layers."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from support import assert_close, draw

import jaxnorm


@pytest.mark.parametrize(
    ("layer", "out_axis"),
    [
        (nn.Dense(6), -1),
        (nn.DenseGeneral((2, 3)), (-2, -1)),
        (nn.Conv(6, (3, 3), use_bias=False), -1),
        (nn.Conv(6, (3, 3), feature_group_count=2), -1),
        (nn.ConvTranspose(6, (3, 3), strides=(2, 2)), -1),
        (nn.ConvTranspose(6, (3, 3), transpose_kernel=True), -2),
    ],
    ids=["dense", "general", "conv", "grouped", "transposed", "transposed kernel"],
)
def test_the_folded_layer_computes_both(layer, out_axis):
    x = draw(0, (2, 5, 5, 4))
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x)["params"]
    params = {name: draw(len(name), leaf.shape) for name, leaf in shapes.items()}
    features = (2, 3) if isinstance(out_axis, tuple) else (6,)
    scale, bias, mean, spread = (draw(seed, features) for seed in range(10, 14))

    @jax.jit
    def compare():
        stats = jaxnorm.RunningStats(mean, spread**2, jnp.int32(0))
        norm = nn.BatchNorm(True, axis=tuple(range(-len(features), 0)), epsilon=0.01)
        variables = {
            "params": {"scale": scale, "bias": bias},
            "batch_stats": {"mean": stats.mean, "var": stats.var},
        }
        kernel, offset = jaxnorm.fold_batch_norm(
            params["kernel"],
            params.get("bias"),
            scale,
            bias,
            stats,
            epsilon=0.01,
            out_axis=out_axis,
        )
        folded = layer.clone(use_bias=True).apply({"params": {"kernel": kernel, "bias": offset}}, x)
        return folded, norm.apply(variables, layer.apply({"params": params}, x))

    assert_close(*compare())
