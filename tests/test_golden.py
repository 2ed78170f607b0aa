"""The functions reproduce what Chainer and Caffe2 recorded."""

import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

import jaxnorm

pytestmark = pytest.mark.pairwise(most=6)

GOLDEN = Path(__file__).with_name("golden")
CASES = json.loads((GOLDEN / "golden.json").read_text())
ARRAYS = dict(np.load(GOLDEN / "golden.npz"))


def cases(*functions):
    """Each case in float32, and Chainer's, which were recorded in float64, in that too."""
    return pytest.mark.parametrize(
        ("case", "dtype", "tolerance"),
        [
            pytest.param(case, dtype, tolerance, id=f"{case['name']}-{dtype}")
            for case in CASES
            for dtype, tolerance in [("float32", 3e-4), ("float64", 1e-10)]
            if case["function"] in functions
            if dtype == "float32" or case["name"].startswith("chainer")
        ],
    )


def reader(case, dtype):
    return lambda *keys: [ARRAYS[f"{case['name']}/{key}"].astype(dtype) for key in keys]


@cases("batch_norm", "batch_renorm")
def test_batch_layers(case, dtype, tolerance, backend, x64):
    if backend == "cpu" and case["name"] == "chainer_bn_split_axes":
        pytest.skip("no kernel has feature axes with a reduced axis between them")
    read = reader(case, dtype)
    layer = partial(getattr(jaxnorm, case["function"]), **case["options"])
    scale, bias, mean, var = read("scale", "bias", "mean", "var")
    stats = jaxnorm.RunningStats(mean, var, np.int32(0))

    @jax.jit
    def train(x, dy, stats):
        function = partial(layer, stats=stats, training=True)
        y, pull, stats = jax.vjp(function, x, scale, bias, has_aux=True)
        return y, pull(dy), stats

    for step in range(3):
        y, grads, stats = train(*read(f"{step}/x", f"{step}/dy"), stats)
        expected = read(*(f"{step}/{key}" for key in ("y", "dx", "dscale", "dbias", "mean", "var")))
        assert_close([y, *grads, stats.mean, stats.var], expected, tolerance)
        assert stats.count == step + 1
    x, expected = read("eval/x", "eval/y")
    y, after = layer(x, scale, bias, stats, training=False)
    assert_close(y, expected, tolerance)
    assert after is stats


@cases("layer_norm")
def test_layer_norm(case, dtype, tolerance, backend, x64):
    read = reader(case, dtype)
    x, scale, bias, dy = read("0/x", "scale", "bias", "0/dy")

    def penalty(x):
        y, pull = jax.vjp(partial(jaxnorm.layer_norm, **case["options"]), x, scale, bias)
        grads = pull(dy)
        return jnp.sum(grads[0] ** 2), (y, *grads)

    expected = read("0/penalty_dx", "0/y", "0/dx", "0/dscale", "0/dbias")
    assert_close(jax.jit(jax.grad(penalty, has_aux=True))(x), expected, tolerance)
    assert_close(penalty(x)[1], expected[1:], tolerance)


@cases("local_response_norm")
def test_local_response_norm(case, dtype, tolerance, backend, x64):
    x, dy, *expected = reader(case, dtype)("0/x", "0/dy", "0/y", "0/dx")
    y, pull = jax.vjp(partial(jaxnorm.local_response_norm, **case["options"]), x)
    assert_close([y, *pull(dy)], expected, tolerance)
