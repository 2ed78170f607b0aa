"""The options of every source, with none of the frameworks at hand."""

import inspect
import math
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from porting_support import MODULES, build_nnx, run_function
from support import assert_close

import jaxnorm
from jaxnorm import porting
from jaxnorm.porting import caffe2, chainer, keras, onnx, torch

CONVERTERS = [
    pytest.param(layer, getattr(getattr(porting, source), layer), id=f"{source}.{layer}")
    for source in porting.__all__
    for layer in getattr(porting, source).__all__
    if layer not in ("variables", "wrapper")
]


@pytest.mark.parametrize(("layer", "convert"), CONVERTERS)
def test_defaults_suit_the_function_and_the_modules(layer, convert):
    required = [
        name
        for name, p in inspect.signature(convert).parameters.items()
        if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    options = convert(**dict.fromkeys(required, 1))
    assert set(options) <= set(inspect.signature(getattr(jaxnorm, layer)).parameters)
    x = jax.ShapeDtypeStruct((2, 32, 3, 32), np.float32)
    module = getattr(jaxnorm.linen, MODULES[layer])(**options)
    mode = {"use_running_average": False} if layer.startswith("batch") else {}
    y, _ = jax.eval_shape(partial(module.init_with_output, **mode), jax.random.key(0), x)
    assert y.shape == jax.eval_shape(lambda x: build_nnx(layer, options, 32)(x), x).shape == x.shape


def test_running_variance_with_pytorch_defaults():
    fresh = {"batch_stats": {"mean": np.zeros(1, np.float32), "var": np.ones(1, np.float32)}}
    x = np.float32([[1], [2], [3], [4]])
    _, stats = run_function("batch_norm", torch.batch_norm(), fresh, x, training=True)
    assert_close(stats, {"mean": np.array([0.25]), "var": np.array([16 / 15])})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (chainer.local_response_norm(3, 1, 1, 1), [0.1667, 0.1333, 0.2143]),
        (torch.local_response_norm(3, 1, 1, 1), [0.375, 0.3529, 0.5625]),
        (caffe2.local_response_norm(3, 1, 1, order="NHWC"), [0.375, 0.3529, 0.5625]),
        (torch.local_response_norm(2, 1, 1, 1), [0.6667, 0.5714, 0.4]),
        (onnx.local_response_norm(2, 1, 1, 1), [0.2857, 0.2667, 0.5455]),
    ],
)
def test_lrn_conventions(options, expected):
    y = jaxnorm.local_response_norm(np.float32([1, 2, 3]), **options)
    np.testing.assert_allclose(y, expected, atol=5e-5)


@pytest.mark.parametrize(
    ("options", "axis"),
    [
        (torch.batch_norm(8), None),
        (torch.layer_norm(8), None),
        (torch.layer_norm([2, 8]), (-2, -1)),
        (onnx.batch_norm(), None),
        (onnx.rms_norm(axis=0, ndim=2), (-2, -1)),
        (chainer.batch_norm(8), None),
        (chainer.batch_norm(axis=0), 1),
        (chainer.batch_norm((3, 8, 8), axis=0), (1, 2, 3)),
        (chainer.batch_norm(axis=(0, 2)), 1),
        (caffe2.group_norm(order="NHWC"), -1),
        (caffe2.instance_norm(), 1),
        (caffe2.layer_norm((3, 8)), (1, 2)),
        (caffe2.layer_norm(axis=-2), (-2, -1)),
        (keras.layer_norm([1, 2]), (1, 2)),
        (keras.group_norm(4, 1), 1),
    ],
)
def test_axis(options, axis):
    assert options.get("axis") == axis


@pytest.mark.parametrize(
    ("layer", "options", "expected"),
    [
        (
            "batch_norm",
            caffe2.batch_norm(scale_init_value=0.1),
            {"scale": 0.1, "bias": 0, "mean": 0, "var": 1},
        ),
        ("batch_norm", torch.batch_norm(bias=False), {"scale": 1, "mean": 0, "var": 1}),
        (
            "batch_norm",
            chainer.batch_norm(use_gamma=False, initial_beta=np.full(2, 3.0), initial_avg_var=0),
            {"bias": 3, "mean": 0, "var": 0},
        ),
        (
            "batch_renorm",
            chainer.batch_renorm(2, 3, 5, 0.9, 2e-5, np.float16, True, True, 2, 3, 4, 5),
            {"scale": 2, "bias": 3, "mean": 4, "var": 5, "count": 0},
        ),
        (
            "batch_norm",
            keras.batch_norm(center=False, gamma_initializer="zeros", moving_mean_initializer=2),
            {"scale": 0, "mean": 2, "var": 1},
        ),
        ("group_norm", keras.group_norm(-1, scale=False, beta_initializer="ones"), {"bias": 1}),
        ("group_norm", caffe2.group_norm(2, 0.0, 0.5, group=2), {"scale": 0, "bias": 0.5}),
        ("layer_norm", chainer.layer_norm(initial_gamma=0.5), {"scale": 0.5, "bias": 0}),
    ],
)
def test_initial_variables(layer, options, expected):
    mode = {"use_running_average": True} if layer.startswith("batch") else {}
    module = getattr(jaxnorm.linen, MODULES[layer])(**options, **mode)
    variables = module.init(jax.random.key(0), np.ones((3, 2), np.float32))
    found = variables["params"] | variables.get("batch_stats", {})
    assert {name: np.unique(value).item() for name, value in found.items()} == pytest.approx(
        expected
    )


def test_keras_defaults_and_renorm_limits():
    options = {"axis": -1, "momentum": 0.99, "epsilon": 1e-3, "unbiased": False}
    assert keras.batch_norm() == options
    assert keras.batch_renorm() == options | {"rmax": math.inf, "dmax": math.inf}
    clipping = {"rmax": 3, "rmin": 1 / 3, "dmax": 5}
    assert keras.batch_renorm(renorm_clipping=clipping) == options | {"rmax": 3, "dmax": 5}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(torch.batch_norm, 0.1), TypeError, "num_features is 0.1"),
        (partial(torch.batch_norm, momentum=1.5), ValueError, "momentum is 1.5"),
        (partial(torch.batch_norm, track_running_stats=False), ValueError, "update_stats=False"),
        (partial(torch.instance_norm, track_running_stats=True), ValueError, "use batch_norm"),
        (partial(torch.layer_norm, ()), ValueError, "normalized_shape is empty"),
        (partial(torch.local_response_norm, 0), ValueError, "size is 0"),
        (partial(onnx.local_response_norm, 3, -1), ValueError, "alpha is -1"),
        (partial(onnx.layer_norm, axis=1), ValueError, "Pass ndim"),
        (partial(onnx.layer_norm, axis=2, ndim=2), ValueError, "ndim is 2"),
        (partial(chainer.batch_norm, axis=(0, -1)), ValueError, "axis is -1"),
        (partial(chainer.batch_norm, axis=(0, 0)), ValueError, "distinct axes"),
        (partial(chainer.batch_norm, 3, axis=(0, 3)), ValueError, "has 3 of them"),
        (partial(caffe2.batch_norm, order="CHWN"), ValueError, "order is 'CHWN'"),
        (partial(caffe2.local_response_norm, 4, 1, 1), ValueError, "only odd"),
        (partial(keras.layer_norm, gamma_initializer="he_normal"), ValueError, "'he_normal'"),
        (partial(keras.batch_renorm, renorm_clipping={"rmax": 2}), ValueError, "1 / rmax = 0.5"),
        (partial(keras.batch_renorm, renorm_clipping={"dmin": 2}), ValueError, "only rmax"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_no_framework_is_imported():
    code = "import sys; from jaxnorm import porting; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert "jaxnorm.porting.torch" in imported
    assert not {"flax", *porting.__all__} & set(imported)


@pytest.mark.parametrize(
    ("convert", "args"),
    [
        (caffe2.batch_norm, ()),
        (caffe2.group_norm, ()),
        (caffe2.instance_norm, ()),
        (caffe2.local_response_norm, (3, 1, 1)),
    ],
)
@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_arguments_of_a_netdef(convert, args, order):
    options = convert(*args, order=order.encode(), is_test=1, use_cudnn=1)
    assert options == convert(*args, order=order)


def test_caffe2_batch_norm_takes_a_size_or_a_momentum_first():
    assert caffe2.batch_norm(64) == caffe2.batch_norm(dim_in=1) == caffe2.batch_norm()
    options = caffe2.batch_norm(momentum=0.5, order="NHWC")
    assert options["momentum"] == 0.5
    assert caffe2.batch_norm(0.5, "NHWC") == caffe2.batch_norm(1, "NHWC", momentum=0.5) == options


def test_chainer_dtype_is_that_of_the_result():
    assert chainer.batch_renorm(dtype=np.float16)["dtype"] == np.float16


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (partial(torch.batch_norm, process_group=object()), ValueError, "axis_index_groups"),
        (partial(torch.layer_norm, dtype="cpu"), TypeError, "dtype is 'cpu'"),
        (partial(onnx.batch_norm, spatial=0), ValueError, "spatial=0.*Pass ndim"),
        (partial(caffe2.batch_norm, momentum=64), ValueError, "momentum is 64"),
        (partial(caffe2.group_norm, groups=2), TypeError, r"unexpected arguments \['groups'\]"),
        (partial(keras.rms_norm, center=True), TypeError, r"unexpected arguments \['center'\]"),
        (partial(keras.layer_norm, rms_scaling=True), ValueError, "none of our layers"),
    ],
)
def test_saved_arguments_that_do_not_carry_over(call, error, message):
    with pytest.raises(error, match=message):
        call()
