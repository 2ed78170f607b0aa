"""Ported configs, layers and files give the results of Keras 3."""

import json
import os

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from porting_support import build_nnx, run_function, run_linen
from support import assert_close, draw

from jaxnorm import porting

os.environ["KERAS_BACKEND"] = "jax"
keras = pytest.importorskip("keras")
h5py = pytest.importorskip("h5py")
layers = keras.layers

X = np.array(draw(0, (3, 2, 4), mean=0.5, spread=2))
OURS = {"gamma": "scale", "scale": "scale", "beta": "bias"}
STATS = {"moving_mean": "mean", "moving_variance": "var"}
CLIPPING = {"rmax": 2.0, "rmin": 0.5, "dmax": 0.25}


def randomized(layer):
    if not layer.built:
        layer.build(X.shape)
    rng = np.random.default_rng(0)
    for weight in layer.weights:
        weight.assign(rng.uniform(0.5, 2, weight.shape))
    return layer


def held_by(layer):
    """The layer's variables, by the names that Keras gives them."""
    tree = {
        collection: {
            names[w.name]: np.asarray(w, np.float32) for w in layer.weights if w.name in names
        }
        for collection, names in [("params", OURS), ("batch_stats", STATS)]
    }
    return {collection: arrays for collection, arrays in tree.items() if arrays}


def sub_model(name):
    x = keras.Input(X.shape[1:])
    return keras.Model(x, layers.BatchNormalization(name="bn")(x), name=name)


@pytest.fixture(scope="module")
def model():
    parts = [
        sub_model("first"),
        sub_model("second"),
        layers.BatchNormalization(name="batch_normalization_1"),  # saved without the number
        layers.BatchNormalization(name="no_center", center=False),
        layers.BatchNormalization(name="no_scale", scale=False),
        layers.BatchNormalization(name="bare", center=False, scale=False),
        layers.BatchNormalization(name="renorm", renorm=True, trainable=False),
        layers.LayerNormalization(name="half", dtype="bfloat16"),
        layers.LayerNormalization(name="shift", scale=False),
        layers.GroupNormalization(2, name="group"),
        layers.RMSNormalization(name="rms"),
    ]
    return randomized(keras.Sequential([keras.Input(X.shape[1:]), *parts]))


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("keras") / "model.weights.h5"
    model.save_weights(path)
    with h5py.File(path) as file:
        yield file


@pytest.fixture(scope="module")
def flat(file):
    paths = []
    file.visit(paths.append)
    return {path: file[path][()] for path in paths if isinstance(file[path], h5py.Dataset)}


@pytest.mark.parametrize(
    ("name", "source", "arguments", "run"),
    [
        ("batch_norm", "BatchNormalization", {"axis": 1, "epsilon": 0.1}, run_function),
        ("batch_norm", "BatchNormalization", {"center": False}, run_linen),
        ("batch_renorm", "BatchNormalization", {"renorm": True}, run_function),
        ("layer_norm", "LayerNormalization", {"axis": [1, 2]}, run_function),
        ("layer_norm", "LayerNormalization", {"center": False, "scale": False}, run_linen),
        ("group_norm", "GroupNormalization", {"groups": 2, "trainable": False}, run_function),
        ("rms_norm", "RMSNormalization", {}, run_function),
    ],
)
def test_config_and_layer(name, source, arguments, run):
    layer = randomized(getattr(layers, source)(**arguments))
    options = getattr(porting.keras, name)(**json.loads(json.dumps(layer.get_config())))
    assert_close(run(name, options, porting.keras.variables(layer), X)[0], layer(X))


@pytest.mark.parametrize(
    ("convert", "name", "arguments"),
    [
        ("batch_norm", "batch_norm", {"momentum": 0.5}),
        ("batch_norm", "batch_norm", {"trainable": False}),
        ("batch_renorm", "batch_renorm", {"renorm": False}),
    ],
)
def test_training_step(convert, name, arguments):
    layer = randomized(layers.BatchNormalization(**arguments))
    options = getattr(porting.keras, convert)(**layer.get_config())
    y, stats = run_linen(name, options, porting.keras.variables(layer), X, training=True)
    assert_close(y, layer(X, training=True))
    assert_close({key: stats[key] for key in ("mean", "var")}, held_by(layer)["batch_stats"])


@pytest.mark.parametrize("convert", [porting.keras.batch_norm, porting.keras.batch_renorm])
def test_first_step_of_renorm(convert):
    layer = layers.BatchNormalization(renorm=True, renorm_clipping=CLIPPING, epsilon=1e-7)
    layer.build(X.shape)
    options, variables = convert(**layer.get_config()), porting.keras.variables(layer)
    y, _ = run_function("batch_renorm", options, variables, X, training=True)
    assert_close(y, layer(X, training=True))


@pytest.mark.parametrize("policy", ["bfloat16", "mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize(
    ("name", "source"), [("batch_norm", "BatchNormalization"), ("layer_norm", "LayerNormalization")]
)
def test_dtype_policy(name, source, policy):
    layer = randomized(getattr(layers, source)(dtype=policy))
    convert, x = getattr(porting.keras, name), jnp.asarray(X, layer.compute_dtype)
    options, variables = convert(**layer.get_config()), porting.keras.variables(layer)
    assert options["dtype"] == convert(dtype=policy)["dtype"] == layer.compute_dtype
    assert convert(dtype=layer.dtype_policy) == convert(dtype=policy)
    module = build_nnx(name, options, 4)
    assert module.scale[...].dtype == layer.variable_dtype
    nnx.update(module, *variables.values())
    assert run_linen(name, options, variables, x)[0].dtype == module(x).dtype == layer(x).dtype


@pytest.mark.parametrize("value", [0.5, np.float32([1, 2, 3, 4])])
def test_constant_initializer(value):
    initializer = keras.initializers.Constant(value)
    config = layers.LayerNormalization(gamma_initializer=initializer).get_config()
    for arguments in (config, {"gamma_initializer": initializer}):
        np.testing.assert_array_equal(porting.keras.layer_norm(**arguments)["scale_init"], value)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"gamma_regularizer": "l2"}, "gamma_regularizer"),
        ({"beta_constraint": "non_neg"}, "beta_constraint"),
        ({"gamma_initializer": "he_normal"}, "gamma_initializer"),
    ],
)
def test_what_cannot_be_ported_is_named(arguments, name):
    config = layers.GroupNormalization(**arguments).get_config()
    with pytest.raises(ValueError, match=f"group_norm: {name} is .*{name}=None"):
        porting.keras.group_norm(**config)
    assert porting.keras.group_norm(**config | {name: None}) == porting.keras.group_norm()


@pytest.mark.parametrize("name", ["first", "second"])
def test_sub_models_that_reuse_a_name(model, name):
    layer = model.get_layer(name).get_layer("bn")
    for weights in (layer, layer.weights, layer.get_weights()):
        assert_close(porting.keras.variables(weights), held_by(layer), 0)
    assert_close(porting.keras.variables(model.get_layer(name), "bn"), held_by(layer), 0)


def test_a_prefix_that_fits_two_layers(model, file):
    for weights, prefix in [(model, "bn"), (model.weights, "bn"), (model, "")]:
        with pytest.raises(ValueError, match=r"more than one layer.*Pass the layer itself"):
            porting.keras.variables(weights, prefix)
    with pytest.raises(ValueError, match="Pass one of") as error:
        porting.keras.variables(file, "bn")
    path = "layers/functional_1/layers/batch_normalization"
    assert path in str(error.value)
    second = model.get_layer("second").get_layer("bn")
    assert_close(porting.keras.variables(file, path), held_by(second), 0)


def test_unbuilt_layer():
    with pytest.raises(ValueError, match="Build the layer"):
        porting.keras.variables(layers.LayerNormalization())


@pytest.mark.parametrize(
    ("name", "path", "arguments"),
    [
        ("batch_normalization_1", "batch_normalization", {}),
        ("no_center", "batch_normalization_1", {"center": False}),
        ("no_scale", "batch_normalization_2", {"scale": False}),
        ("bare", "batch_normalization_3", {}),
        ("renorm", "batch_normalization_4", {}),
        ("half", "layer_normalization", {}),
        ("shift", "layer_normalization_1", {"scale": False}),
        ("group", "group_normalization", {}),
        ("rms", "rms_normalization", {}),
    ],
)
def test_weights_file(model, file, flat, name, path, arguments):
    path, expected = f"layers/{path}", held_by(model.get_layer(name))
    for weights, prefix in [
        (file, name),
        (file, path),
        (file[path], ""),
        (file[f"{path}/vars"], ""),
        (flat, path),
        (flat, f"{path}/vars"),
        ({f"/{key}": array for key, array in flat.items()}, path),
    ]:
        assert_close(porting.keras.variables(weights, prefix, **arguments), expected, 0)


@pytest.mark.parametrize(
    ("prefix", "arguments", "message"),
    [
        ("no_center", {}, "3 numbered.*ambiguous.*center=True, scale=False.*center=False"),
        ("shift", {}, "1 numbered.*ambiguous"),
        ("renorm", {"center": False}, "unlike a layer with center=False"),
    ],
)
def test_ambiguous_numbers(file, prefix, arguments, message):
    with pytest.raises(ValueError, match=message):
        porting.keras.variables(file, prefix, **arguments)


def test_a_name_is_not_mistaken_for_another_layers_path(flat):
    with pytest.raises(KeyError, match="Pass a whole path"):
        porting.keras.variables(flat, "batch_normalization_1")


@pytest.mark.parametrize(
    ("port", "kind"),
    [
        ("batch_norm", "BatchNormalization"),
        ("layer_norm", "LayerNormalization"),
        ("rms_norm", "RMSNormalization"),
        ("group_norm", "GroupNormalization"),
    ],
)
def test_the_default_epsilon_is_that_of_keras(port, kind):
    assert getattr(porting.keras, port)()["epsilon"] == getattr(layers, kind)().epsilon
