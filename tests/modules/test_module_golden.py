"""The modules reproduce what Chainer and Caffe2 recorded."""

import jax
import numpy as np
import pytest
from module_support import Layer
from support import assert_close
from test_golden import CASES, reader

pytestmark = pytest.mark.pairwise(most=8)

NAMES = {
    "batch_norm": "BatchNorm",
    "batch_renorm": "BatchRenorm",
    "layer_norm": "LayerNorm",
    "local_response_norm": "LocalResponseNorm",
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_golden_case(case, backend):
    if backend == "cpu" and case["name"] == "chainer_bn_split_axes":
        pytest.skip("no kernel serves feature axes with a reduced axis between them")
    read, name = reader(case, np.float32), NAMES[case["function"]]
    has_stats = name.startswith("Batch")
    params = [] if name == "LocalResponseNorm" else ["scale", "bias"]
    stats = ["mean", "var"] if has_stats else []
    initial = {f"{key}_init": read(key)[0] for key in params + stats}
    features = initial["scale_init"].shape if params else None
    layers = [Layer(api, name, features, **case["options"], **initial) for api in ("linen", "nnx")]

    def train(layer, variables, x, dy):
        def forward(x, params):
            return layer.apply({**variables, "params": params}, x)

        y, pull, after = jax.vjp(forward, x, variables.get("params", {}), has_aux=True)
        dx, grads = pull(dy)
        seen = [y, dx, *(grads[key] for key in params), *(after["batch_stats"][k] for k in stats)]
        return seen, after

    @jax.jit
    def step(states, x, dy):
        results = [train(*pair, x, dy) for pair in zip(layers, states, strict=True)]
        return tuple(zip(*results, strict=True))

    states = jax.jit(lambda x: tuple(layer.init(x) for layer in layers))(*read("0/x"))
    for i in range(3 if has_stats else 1):
        seen, states = step(states, *read(f"{i}/x", f"{i}/dy"))
        keys = ["y", "dx", *(f"d{key}" for key in params), *stats]
        assert_close(seen, [read(*(f"{i}/{key}" for key in keys))] * 2, 3e-4)
    if has_stats:
        x, expected = read("eval/x", "eval/y")
        for layer, variables in zip(layers, states, strict=True):
            assert_close(layer.apply(variables, x, use_running_average=True)[0], expected, 3e-4)
