"""What the modules offer beyond Flax's, and how they refuse bad input."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from module_support import OURS, Layer, both_apis, column
from support import assert_close, draw

import jaxnorm
from jaxnorm import linen
from jaxnorm.nnx import BatchNorm, BatchRenorm, FinetuneCount, start_finetuning

X = draw(0, (4, 6, 3, 2), mean=1.0)


def trained(function, x, shape, **options):
    return function(x, None, None, jaxnorm.init_stats(shape), training=True, **options)[0]


@both_apis
@pytest.mark.parametrize(
    ("name", "features", "options"),
    [
        ("BatchNorm", (6, 2), {"axis": [1, 3], "virtual_batch_size": 2, "activation": "silu"}),
        ("BatchRenorm", (6,), {"axis": 1, "rmax": 2.0, "dmax": 0.5, "activation": "relu"}),
        ("LayerNorm", (6, 3), {"axis": (1, 2)}),
        ("LayerNorm", 18, {"axis": (1, 2), "reduction_axes": -1, "epsilon": 0.1}),
        ("RMSNorm", 6, {"axis": 1}),
        ("InstanceNorm", 6, {"axis": 1}),
        ("GroupNorm", 6, {"axis": 1, "num_groups": 3, "activation": "relu"}),
        ("LocalResponseNorm", None, {"axis": 1, "size": (2, 1), "k": 1, "alpha": 0.1}),
    ],
)
def test_options_mean_what_they_do_in_the_functions(api, name, features, options):
    function = {
        "BatchNorm": lambda x, **o: trained(jaxnorm.batch_norm, x, features, **o),
        "BatchRenorm": lambda x, **o: trained(jaxnorm.batch_renorm, x, features, **o),
        "LayerNorm": jaxnorm.layer_norm,
        "RMSNorm": jaxnorm.rms_norm,
        "InstanceNorm": jaxnorm.instance_norm,
        "GroupNorm": jaxnorm.group_norm,
        "LocalResponseNorm": jaxnorm.local_response_norm,
    }[name]
    layer = Layer(api, name, features, **options)
    assert_close(*jax.jit(lambda x: (layer.run(x)[0], function(x, **options)))(X))


def test_axis_survives_cloning_and_tells_modules_apart():
    layer = linen.LayerNorm(axis=(1, 2))
    assert layer.clone(epsilon=0.1).reduction_axes == (1, 2)
    for axis in (2, (0, 1), None):
        assert layer.clone(axis=3).clone(axis=axis) == linen.LayerNorm(axis=axis)
    assert linen.RMSNorm(axis=1, reduction_axes=0).clone(axis=2).reduction_axes == 0
    assert linen.InstanceNorm(axis=1).clone(axis=2).feature_axes == 2
    assert layer != linen.LayerNorm(axis=(1, 2), reduction_axes=-1)


@both_apis
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize(
    "dtypes", [("float32", "float32"), ("bfloat16", "float32"), ("float32", "int32")]
)
def test_residual(api, name, dtypes):
    x, residual = (draw(seed, (3, 8), dtype, spread=3.0) for seed, dtype in enumerate(dtypes))
    layer = Layer(api, name, 8, scale_init=0.5)
    fused, plain = jax.jit(lambda: (layer.run(x, residual=residual), layer.run(x + residual)))()
    assert_close(fused[0], (plain[0], x + residual))
    assert fused[0][1].dtype == jnp.float32


@both_apis
def test_half_precision_input_reaches_the_kernel_unconverted(api, kernels):
    text = jax.jit(Layer(api, "LayerNorm", 2).run).lower(X.astype("bfloat16")).as_text()
    (call,) = (line for line in text.splitlines() if "@jaxnorm(" in line)
    assert re.search(r"\(.*tensor<4x6x3x2xbf16>.*\) -> \(tensor<4x6x3x2xf32>", call)


@both_apis
def test_initial_values(api):
    options = {"scale_init": 0.1, "bias_init": np.array([1, 2]), "var_init": [3.0, 4.0]}
    variables = Layer(api, "BatchNorm", 2, mean_init=nn.initializers.constant(5), **options).init(X)
    expected = {
        "batch_stats": {"mean": np.array([5, 5]), "var": np.array([3, 4])},
        "params": {"bias": np.array([1, 2]), "scale": np.array([0.1, 0.1])},
    }
    assert_close(variables, expected)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}


def test_statistics_keep_their_partitioning_through_a_step():
    init = nn.with_partitioning(nn.initializers.zeros, ("model",))
    mean = Layer("linen", "BatchNorm", mean_init=init, momentum=0.5).run(column(1, 3))[1][
        "batch_stats"
    ]["mean"]
    assert (mean.names, mean.value) == (("model",), 1)


@both_apis
@pytest.mark.parametrize("name", ["BatchNorm", "BatchRenorm"])
def test_update_stats_false_stores_nothing(api, name):
    layer, x = Layer(api, name, 1), column(1, 3)
    y, after = layer.run(x, update_stats=False)
    assert_close(y, column(-1, 1))
    assert_close(after, layer.init(x), tolerance=0)


@both_apis
def test_renorm_follows_schedules_of_its_own_steps(api):
    layer = Layer(api, "BatchRenorm", 1, rmax=1, dmax=optax.linear_schedule(0, 1, 2), momentum=1.0)
    x, step = column(9, 11), jax.jit(layer.apply)
    variables = layer.init(x)
    for count, d in enumerate([0, 0.5, 1, 1]):
        assert variables["batch_stats"]["count"] == count
        y, variables = step(variables, x)
        assert_close(y, column(d - 1, d + 1))
    assert step(variables, x * jnp.inf)[1]["batch_stats"]["count"] == 4


@both_apis
def test_renorm_defaults_to_the_papers_schedule(api):
    layer, x = Layer(api, "BatchRenorm", 1), column(90, 110)
    variables = layer.init(x)
    assert variables["batch_stats"]["count"].dtype == jnp.int32
    variables["batch_stats"]["count"] = jnp.int32(15_000)
    r, d = 1 + 2 * 10 / 35, 2.5
    assert_close(jax.jit(layer.apply)(variables, x)[0], column(d - r, d + r))


@both_apis
def test_renorm_opens_batch_norm_variables(api):
    x = column(1, 3)
    _, after = jax.jit(Layer(api, "BatchRenorm", 1).apply)(Layer(api, "BatchNorm", 1).init(x), x)
    assert after["batch_stats"]["count"] == 1


@both_apis
@pytest.mark.parametrize(
    ("name", "options", "call", "steps"),
    [
        ("BatchNorm", {}, {"finetune": True}, None),
        ("BatchRenorm", {}, {"finetune": True}, 0),
        ("BatchRenorm", {"momentum": None}, {}, 2),
    ],
)
def test_finetuning_averages_batches(api, name, options, call, steps):
    layer = Layer(api, name, 1, mean_init=50.0, **options)
    step = jax.jit(lambda variables, x: layer.apply(variables, x, **call)[1])
    variables = step(step(layer.init(column(0, 0)), column(1, 3)), column(4, 8))
    assert variables.pop("finetune") == {"count": 2}
    stats = variables["batch_stats"]
    assert (stats["mean"], stats["var"], stats.get("count")) == (4, 2.5, steps)
    assert step(variables, column(0, 2))["batch_stats"]["mean"] == 1


def test_linen_finetuning_needs_its_collection():
    layer, x = linen.BatchNorm(), column(1, 3)
    variables = layer.init(jax.random.key(0), x, finetune=True)
    assert variables["finetune"] == {"count": 0}
    with pytest.raises(ValueError, match="'finetune' collection, which is not mutable"):
        layer.apply(variables, x, finetune=True, mutable=["batch_stats"])


def test_nnx_finetuning_counter_comes_and_goes():
    layer = BatchNorm(1, rngs=nnx.Rngs(0))
    ordinary = jax.tree.structure(nnx.state(layer))
    step = nnx.jit(lambda layer, x: layer(x, finetune=True))
    with pytest.raises(ValueError, match="start_finetuning"):
        step(layer, column(1, 3))
    layer(column(1, 3), finetune=True)
    step(layer, column(5, 7))
    assert layer.mean[...] == 4
    assert jax.tree.structure(nnx.state(layer, (nnx.Param, nnx.BatchStat))) == ordinary
    start_finetuning(layer)
    step(layer, column(5, 7))
    assert layer.mean[...] == 6
    nnx.pop(layer, FinetuneCount)
    assert jax.tree.structure(nnx.state(layer)) == ordinary


@pytest.mark.parametrize("kind", [BatchNorm, BatchRenorm])
def test_nnx_modes_and_views(kind):
    model, x = nnx.Sequential(kind(1, momentum=0.5, rngs=nnx.Rngs(0))), column(1, 3)
    (layer,) = model.layers
    assert_close(nnx.view(model, use_running_average=True)(x), x)
    assert_close(nnx.view(model, frozen=True)(x), x)
    model.eval()
    assert_close(model(x), x)
    model.train()
    graphdef, params, stats = nnx.split(model, nnx.Param, nnx.BatchStat)
    assert_close(nnx.merge(graphdef, params, stats, copy=True)(x), column(-1, 1))
    assert layer.mean[...] == 0
    nnx.view(model, only=nnx.BatchNorm, use_running_average=False)(x)
    assert layer.mean[...] == 1
    assert "frozen" in nnx.view_info(model)


def test_nnx_trains_statistics_restored_as_numpy():
    layer = BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
    nnx.update(layer, jax.tree.map(np.asarray, nnx.state(layer)))
    layer(np.array([[1.0], [3.0]], np.float32))
    assert layer.mean[...] == 1


@both_apis
def test_local_response_norm_converts_integers(api):
    y, variables = Layer(api, "LocalResponseNorm", size=3, alpha=1, beta=1, k=1).run([1, 2, 3])
    assert_close(y, np.array([1 / 6, 2 / 15, 3 / 14]))
    assert variables == {}


@both_apis
@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("BatchNorm", {"scale_init": np.ones(1)}, r"scale_init has shape \(1,\).*\(2,\)"),
        ("BatchNorm", {"var_init": np.ones((1, 2))}, r"var_init has shape \(1, 2\)"),
        ("BatchNorm", {"axis": 4}, "axis=4 is out of range"),
        ("BatchNorm", {"momentum": 1.5}, "momentum is 1.5"),
        ("BatchNorm", {"virtual_batch_size": 3}, "does not divide the batch"),
        ("BatchRenorm", {"rmax": 0.5}, "rmax is 0.5"),
        ("BatchRenorm", {"dmax": -1}, "dmax is -1"),
        ("LayerNorm", {"feature_axes": (3, -1)}, "feature_axes=.* has a repeated axis"),
        ("LayerNorm", {"axis": 1, "feature_axes": -1}, "both name the feature axes"),
        ("LayerNorm", {"dtype": jnp.int32}, "dtype is int32"),
        ("RMSNorm", {"epsilon": -1}, "epsilon is -1"),
        ("GroupNorm", {"group_size": 2}, "exactly one must be set"),
        ("GroupNorm", {"num_groups": None}, "exactly one must be set"),
        ("GroupNorm", {"num_groups": 0}, "num_groups is 0"),
        ("GroupNorm", {"num_groups": None, "group_size": 3}, "group_size=3 does not divide"),
        ("GroupNorm", {"num_groups": 1, "axis": (1, 3)}, "exactly one"),
        ("GroupNorm", {"num_groups": 1, "reduction_axes": 1}, "must include the channel axis"),
        ("InstanceNorm", {"feature_axes": 0}, "which is the batch"),
    ],
)
def test_bad_options(api, name, options, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(Layer(api, name, 2, **options).run, X)


@both_apis
def test_input_that_is_no_array(api):
    layer = Layer(api, "LayerNorm", 2)
    with pytest.raises(TypeError, match="LayerNorm: x is a dict"):
        layer.apply(layer.init(X), {"image": X})


def test_nnx_input_in_another_layout():
    with pytest.raises(ValueError, match="For channels-first input, pass axis=1"):
        BatchNorm(6, rngs=nnx.Rngs(0))(X)


@both_apis
@pytest.mark.parametrize("flag", ["use_running_average", "update_stats", "finetune"])
def test_flags_are_static_bools(api, flag):
    layer = Layer(api, "BatchNorm", 2)
    with pytest.raises(TypeError, match=f"{flag} is 'False', but must be True or False"):
        jax.eval_shape(lambda: layer.run(X, **{flag: "False"}))
    if flag != "finetune":
        with pytest.raises(TypeError, match=f"{flag} is traced.*static_argnames"):
            jax.eval_shape(lambda value: layer.run(X, **{flag: value}), True)


def test_the_mode_is_given_exactly_once():
    with pytest.raises(ValueError, match="use_running_average is not set"):
        linen.BatchNorm().init(jax.random.key(0), X)
    with pytest.raises(ValueError, match="use_running_average is not set"):
        OURS["nnx"].BatchNorm(2, use_running_average=None, rngs=nnx.Rngs(0))(X)
    with pytest.raises(ValueError, match="use_running_average"):
        linen.BatchNorm(True).init(jax.random.key(0), X, False)
