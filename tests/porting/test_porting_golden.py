"""Ported options and checkpoints give what Chainer and Caffe2 recorded."""

import json
from pathlib import Path

import numpy as np
import pytest
from porting_support import run_function, run_linen
from support import assert_close

from jaxnorm.porting import caffe2, chainer

GOLDEN = Path(__file__).parents[1] / "golden"
CASES = {case["name"]: case for case in json.loads((GOLDEN / "golden.json").read_text())}
ARRAYS = dict(np.load(GOLDEN / "golden.npz"))
TOLERANCE = 3e-4  # of the recordings in float32; see their README
FIRST = {"axis": 1}

# The arguments that each case was recorded with.
OPTIONS = {
    "chainer_bn_2d": chainer.batch_norm(5),
    "chainer_bn_nchw": chainer.batch_norm(axis=(0, 2, 3)),
    "chainer_bn_nhwc": chainer.batch_norm(axis=(0, 1, 2)),
    "chainer_bn_split_axes": chainer.batch_norm((5, 2), axis=(0, 2)),
    "chainer_renorm_off": chainer.batch_renorm(5),
    "chainer_renorm_clipped": chainer.batch_renorm(5, 1.2, 0.4) | FIRST,
    "chainer_ln": chainer.layer_norm(15, eps=1e-5),
    "chainer_lrn_alexnet": chainer.local_response_norm() | FIRST,
    "chainer_lrn_strong": chainer.local_response_norm(3, 1, 0.3, 0.6),
    "chainer_lrn_even": chainer.local_response_norm(n=4, alpha=0.1) | FIRST,
    "caffe2_bn_nchw": caffe2.batch_norm(),
    "caffe2_bn_nhwc": caffe2.batch_norm(order="NHWC"),
}


def ported_variables(name):
    source, keys = chainer, ("gamma", "beta", "avg_mean", "avg_var")
    if name.startswith("caffe2"):
        source, keys = caffe2, ("scale", "bias", "running_mean", "running_inv_var")
    recorded = (f"{name}/{key}" for key in ("scale", "bias", "mean", "var"))
    weights = {
        f"n/{key}": ARRAYS[at] for key, at in zip(keys, recorded, strict=True) if at in ARRAYS
    }
    return source.variables(weights, "n") if weights else {}


@pytest.mark.parametrize("name", OPTIONS)
def test_recorded_step(name):
    x = ARRAYS[f"{name}/0/x"].astype(np.float32)
    y, stats = run_function(CASES[name]["function"], OPTIONS[name], ported_variables(name), x, True)
    found = {"y": y} | stats
    expected = {key: ARRAYS[f"{name}/0/{key}"].astype(np.float64) for key in found}
    assert_close(found, expected, TOLERANCE)


def test_chainer_checkpoint():
    with np.load(GOLDEN / "chainer_checkpoint_eval.npz") as recorded:
        x, expected = recorded["x"], recorded["y"]
    with np.load(GOLDEN / "chainer_checkpoint.npz") as weights:
        for layer, options, prefix in [
            ("batch_norm", chainer.batch_norm(4), "block/0"),
            ("batch_renorm", chainer.batch_renorm(4, use_beta=False), "/renorm"),
            ("layer_norm", chainer.layer_norm(4), "norm/"),
        ]:
            x, _ = run_linen(layer, options, chainer.variables(weights, prefix), x)
    assert_close(x, expected)
