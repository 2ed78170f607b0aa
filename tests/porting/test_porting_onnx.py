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


def one_node(operator, attributes, shapes, outputs=("y",)):
    """A model of one node, and the variables ported from its initializers."""
    helper, rng = onnx.helper, np.random.default_rng(0)
    weights = {f"w{i}": rng.uniform(0.5, 2, s).astype(np.float32) for i, s in enumerate(shapes)}
    node = helper.make_node(operator, ["x", *weights], outputs, **attributes)
    x, *results = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
        for name in ("x", *outputs)
    )
    initializers = [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph([node], "test", [x], results, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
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
    assert_close(run_function("batch_norm", options, variables, X, True), run_onnx(model))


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
