"""Patches, trains, labels and recalibrates a linen model, in a process that never imports NNX.

test_package.py runs it, and CI does so again on a JAX under which NNX cannot be imported.
"""

import sys

import jax
import numpy as np
from flax import linen as nn

import jaxnorm.linen

x = np.random.default_rng(0).normal(2, 3, (16, 4)).astype("float32")
model = jaxnorm.linen.patch(nn.BatchNorm(use_running_average=False), adapters={nn.Dense: print})
variables = model.init(jax.random.key(0), x)


@jax.jit
@jax.value_and_grad
def loss(params):
    y, _ = model.apply({**variables, "params": params}, x, mutable="batch_stats")
    return ((y - x) ** 2).mean(0).sum()


params = variables["params"]
for _ in range(20):
    value, grads = loss(params)
    params = jax.tree.map(lambda p, g: p - g / 4, params, grads)
assert value < 1e-6
labels = jaxnorm.linen.param_labels(model, variables, x)
assert labels == {"scale": "norm_scale", "bias": "norm_bias"}
stats = jaxnorm.linen.recalibrate(model, variables, [x])["batch_stats"]
np.testing.assert_allclose(stats["var"], x.var(0), rtol=1e-5)
assert "flax.nnx" not in sys.modules
print(f"A linen model trained on jax {jax.__version__}, without NNX.")
