"""Ported attributes and initializers give ONNX Runtime's results."""

import numpy as np
import pytest
from porting_support import run_function, run_linen
from support import assert_close, draw

from jaxnorm import porting

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

X = np.array(draw(0, (3, 6, 2, 4), mean=0.5, spread=2))
FIRST = {"axis": 1}


def one_model(operator, attributes, shapes, outputs=("y",), opset=23):
    """A model of one node, with initializers of these shapes."""
    helper, rng = onnx.helper, np.random.default_rng(0)
    weights = {f"w{i}": rng.uniform(0.5, 2, s).astype(np.float32) for i, s in enumerate(shapes)}
    node = helper.make_node(operator, ["x", *weights], outputs, **attributes)
    x, *results = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in ("x", *outputs)
    )
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph([node], "test", [x], results, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=11)


def initializers_of(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def one_node(*args, **kwargs):
    """The model, and the variables ported from its initializers."""
    model = one_model(*args, **kwargs)
    weights, node = initializers_of(model), model.graph.node[0]
    return model, porting.onnx.variables(weights, node.input[1:]) if weights else {}


def run_onnx(model):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), settings).run(None, {"x": X})


@pytest.mark.parametrize(
    ("layer", "operator", "attributes", "shapes", "layout"),
    [
        ("batch_norm", "BatchNormalization", {"epsilon": 0.1}, [6] * 4, FIRST),
        ("layer_norm", "LayerNormalization", {}, [4, 4], {}),
        ("layer_norm", "LayerNormalization", {"axis": -2, "stash_type": 1}, [(2, 4)] * 2, {}),
        ("rms_norm", "RMSNormalization", {"axis": -2, "epsilon": 0.1}, [(2, 4)], {}),
        ("group_norm", "GroupNormalization", {"num_groups": 2, "epsilon": 0.1}, [6, 6], FIRST),
        ("instance_norm", "InstanceNormalization", {"epsilon": 0.1}, [6, 6], FIRST),
        ("local_response_norm", "LRN", {"size": 3, "alpha": 0.5, "beta": 0.6}, [], FIRST),
    ],
)
def test_operators(layer, operator, attributes, shapes, layout):
    model, variables = one_node(operator, attributes, shapes)
    options = getattr(porting.onnx, layer)(**attributes) | layout
    assert_close(run_linen(layer, options, variables, X)[0], run_onnx(model)[0])


def test_axis_from_the_front():
    model, variables = one_node("LayerNormalization", {"axis": 1}, [X.shape[1:]] * 2)
    options = porting.onnx.layer_norm(axis=1, ndim=4)
    assert_close(run_function("layer_norm", options, variables, X)[0], run_onnx(model)[0])


def test_batch_norm_in_training():
    attributes = {"training_mode": 1}
    model, variables = one_node("BatchNormalization", attributes, [6] * 4, ("y", "mean", "var"))
    options = porting.onnx.batch_norm(**attributes) | FIRST
    y, stats = run_function("batch_norm", options, variables, X, True)
    assert_close([y, stats["mean"], stats["var"]], run_onnx(model))


@pytest.mark.parametrize(
    ("layer", "operator"),
    [
        ("batch_norm", "BatchNormalization"),
        ("layer_norm", "LayerNormalization"),
        ("rms_norm", "RMSNormalization"),
        ("group_norm", "GroupNormalization"),
        ("instance_norm", "InstanceNormalization"),
        ("local_response_norm", "LRN"),
    ],
)
def test_defaults_are_the_specification(layer, operator):
    schema = onnx.defs.get_schema(operator, 23).attributes
    required = {name: 3 for name, attribute in schema.items() if attribute.required}
    defaults = {
        name: onnx.helper.get_attribute_value(attribute.default_value)
        for name, attribute in schema.items()
        if not attribute.required
    }
    convert = getattr(porting.onnx, layer)
    assert_close(convert(**required), convert(**required, **defaults), 1e-7)  # they are float32


def test_group_norm_of_opset_18():
    model = one_model("GroupNormalization", {"num_groups": 2}, [2, 2], opset=18)
    weights, node = initializers_of(model), model.graph.node[0]
    grouped = X.astype(np.float64).reshape(3, 2, -1)  # ONNX Runtime has dropped this version
    deviation = np.sqrt(grouped.var(-1, keepdims=True) + 1e-5)
    normalized = (grouped - grouped.mean(-1, keepdims=True)) / deviation
    expected = (normalized * weights["w0"][:, None] + weights["w1"][:, None]).reshape(X.shape)
    for prefix in (node, node.input[1:]):
        variables = porting.onnx.variables(weights, prefix, shape=6)
        y, _ = run_function("group_norm", porting.onnx.group_norm(2) | FIRST, variables, X)
        assert_close(y, expected)
    with pytest.raises(ValueError, match=r"each of 2 groups.*shape=x.shape\[1\]"):
        porting.onnx.variables(weights, node)


@pytest.mark.parametrize(
    ("attributes", "shape", "layout"), [({"spatial": 1}, 6, FIRST), ({"spatial": 0}, (6, 2, 4), {})]
)
def test_batch_norm_of_opset_7(attributes, shape, layout):
    model, variables = one_node("BatchNormalization", attributes, [shape] * 4, opset=7)
    options = porting.onnx.batch_norm(**attributes, ndim=4) | layout
    assert_close(run_linen("batch_norm", options, variables, X)[0], run_onnx(model)[0])


def test_attributes_of_opset_1():
    batch, instance = porting.onnx.batch_norm, porting.onnx.instance_norm
    assert batch(is_test=1, spatial=1, consumed_inputs=[0, 0, 0, 1, 1]) == batch()
    assert instance(consumed_inputs=[0, 0, 0]) == instance()


@pytest.mark.parametrize(
    ("layer", "operator", "axis", "shapes", "shape"),
    [
        ("layer_norm", "LayerNormalization", -1, [(1, 1, 4), 4], None),
        ("rms_norm", "RMSNormalization", -1, [(1, 1, 4)], None),
        ("layer_norm", "LayerNormalization", -2, [(1, 1, 2, 4)] * 2, None),
        ("layer_norm", "LayerNormalization", -2, [4, (2, 1)], (2, 4)),
    ],
)
def test_parameters_that_broadcast(layer, operator, axis, shapes, shape):
    model = one_model(operator, {"axis": axis}, shapes)
    weights, node = initializers_of(model), model.graph.node[0]
    options = getattr(porting.onnx, layer)(axis=axis)
    for prefix in [node, node.input[1:]] if axis == -1 else [node]:
        variables = porting.onnx.variables(weights, prefix, **({"shape": shape} if shape else {}))
        assert_close(run_linen(layer, options, variables, X)[0], run_onnx(model)[0])


def test_a_feature_axis_of_size_1_stays():
    model = one_model("LayerNormalization", {"axis": -2}, [(1, 4)])
    variables = porting.onnx.variables(initializers_of(model), model.graph.node[0])
    assert variables["params"]["scale"].shape == (1, 4)
