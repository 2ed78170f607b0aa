"""Reading one layer of a checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close

from jaxnorm.porting import caffe2, chainer, keras, onnx, torch


def checkpoint(keys, dtype=np.float32):
    """The arrays hold 1, 2, 3 and so on."""
    return {key: np.full(3, i + 1, dtype) for i, key in enumerate(keys.split())}


def values(variables):
    return jax.tree.map(lambda array: np.unique(array).item(), variables)


BATCH_NORM = {"params": {"scale": 1, "bias": 2}, "batch_stats": {"mean": 3, "var": 4}}
STATE_DICT = "bn.weight bn.bias bn.running_mean bn.running_var"


@pytest.mark.parametrize(
    ("source", "keys", "prefix"),
    [
        (torch, f"{STATE_DICT} bn2.weight", "bn"),
        (torch, STATE_DICT, "bn."),
        (torch, "weight bias running_mean running_var", ""),
        (chainer, "a/0/gamma a/0/beta a/0/avg_mean a/0/avg_var a/0/N", "a/0"),
        (caffe2, "bn/scale bn/bias bn/running_mean bn/running_inv_var", "bn"),
        (caffe2, "bn_s bn_b bn_rm bn_riv bn_s_momentum", "bn"),
        (keras, "bn/gamma bn/beta bn/moving_mean bn/moving_variance", "bn"),
        (keras, "bn/gamma:0 bn/beta:0 bn/moving_mean:0 bn/moving_variance:0", "bn"),
        (onnx, "d c b a", ["d", "c", "b", "a"]),
        (onnx, "bn_scale bn_B bn_input_mean bn_input_var", "bn"),
        (onnx, STATE_DICT, "bn"),
    ],
)
def test_names(source, keys, prefix):
    assert values(source.variables(checkpoint(keys), prefix)) == BATCH_NORM


@pytest.mark.parametrize(
    ("source", "keys", "prefix", "expected"),
    [
        (torch, "running_mean running_var", "", {"batch_stats": {"mean": 1, "var": 2}}),
        (chainer, "n/beta", "n", {"params": {"bias": 1}}),
        (keras, "n/scale", "n", {"params": {"scale": 1}}),
        (caffe2, "n_scale n_bias", "n", {"params": {"scale": 1, "bias": 2}}),
        (onnx, "w", ["w", ""], {"params": {"scale": 1}}),
    ],
)
def test_only_what_the_layer_has(source, keys, prefix, expected):
    assert values(source.variables(checkpoint(keys), prefix)) == expected


@pytest.mark.parametrize(
    ("stored", "loaded"), [("float16", "float32"), ("bfloat16", "float32"), ("float64", "float64")]
)
def test_float32_or_wider(stored, loaded, x64):
    variables = torch.variables(checkpoint(STATE_DICT, jnp.dtype(stored)), "bn")
    assert {array.dtype.name for array in jax.tree.leaves(variables)} == {loaded}


def test_subnormal_variance_survives():
    weights = checkpoint(STATE_DICT) | {"bn.running_var": np.full(3, 5e-45, np.float32)}
    assert_close(torch.variables(weights, "bn")["batch_stats"]["var"], weights["bn.running_var"], 0)


def test_open_safetensors_file(tmp_path):
    safetensors = pytest.importorskip("safetensors")
    path = tmp_path / "model.safetensors"
    pytest.importorskip("safetensors.numpy").save_file(checkpoint(STATE_DICT, jnp.bfloat16), path)
    with safetensors.safe_open(path, "numpy") as weights:
        assert values(torch.variables(weights, "bn")) == BATCH_NORM


@pytest.mark.parametrize(
    ("source", "weights", "prefix", "error", "message"),
    [
        (torch, checkpoint(STATE_DICT), "norm", KeyError, "none of.*norm.weight.*holds.*bn.bias"),
        (torch, checkpoint("bias running_mean"), "", KeyError, "lacks.*running_var.*holds.*bias"),
        (
            torch,
            checkpoint(" ".join(f"module.layer{i}.bn.weight" for i in range(99))),
            "layer71.bn",
            KeyError,
            r"99 keys, the nearest are \['module.layer71.bn.weight'",
        ),
        (onnx, checkpoint("a"), ["a", "b"], KeyError, r"lacks \['b'\]"),
        (onnx, checkpoint("a"), list("xabcd"), ValueError, r"node.input\[1:\]"),
        (
            chainer,
            {"gamma": np.ones(3), "beta": np.ones((1, 3))},
            "",
            ValueError,
            r"'gamma': \(3,\), 'beta': \(1, 3\)",
        ),
        (torch, checkpoint("weight", np.int8), "", TypeError, "'weight' has dtype int8"),
        (torch, "model.safetensors", "bn", TypeError, "Load the checkpoint"),
        (torch, checkpoint("0.weight"), 0, TypeError, "prefix is 0"),
    ],
)
def test_errors_say_what_is_there(source, weights, prefix, error, message):
    with pytest.raises(error, match=message):
        source.variables(weights, prefix)


@pytest.mark.parametrize(
    ("source", "known", "unknown"),
    [
        (torch, "bn.bias", "bn.weight_orig"),
        (torch, "bn.bias", "bn.parametrizations.weight.original"),
        (torch, "bn.weight bn.bias", "bn.gamma"),
        (chainer, "bn/beta bn/N", "bn/scale"),
        (caffe2, "bn_b", "bn_gamma"),
        (caffe2, "bn_b", "bn_s_orig"),
        (caffe2, "bn/bias", "bn/weight"),
        (keras, "bn/beta", "bn/kernel"),
        (keras, "bn/vars/0 bn/vars/1 bn/vars/2 bn/vars/3", "bn/gate/vars/0"),
        (onnx, "bn.bias", "bn.weight_orig"),
        (onnx, "bn_scale bn_B", "bn_moving_mean"),
    ],
)
def test_unknown_keys_are_named(source, known, unknown):
    weights = checkpoint(f"{known} {unknown}")
    with pytest.raises(ValueError, match=f"do not know.*'{unknown}'"):
        source.variables(weights, "bn")
    expected = values(source.variables(checkpoint(known), "bn"))
    assert values(source.variables(weights, "bn", ignore=[unknown[3:]])) == expected


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        (torch, "bn.gamma bn.beta bn.running_mean bn.running_var bn.num_batches_tracked"),
        (caffe2, "bn_s bn_b bn_rm bn_riv bn_sm bn_siv bn_1 bn_1_s bn_1_rm bn_fc_w bn_2/scale"),
        (onnx, "bn_scale bn_B bn_mean bn_var bn_1_scale bn_1_var"),
        (keras, "layers/bn/vars/0 layers/bn/vars/1 layers/bn/vars/2 layers/bn/vars/3"),
    ],
)
def test_other_names_and_neighbours(source, keys):
    assert values(source.variables(checkpoint(keys), "bn")) == BATCH_NORM


def test_two_numbered_arrays_of_an_unknown_class():
    weights = checkpoint("norm/vars/0 norm/vars/1")
    with pytest.raises(ValueError, match=r"ambiguous.*\['scale', 'bias'\].*\['mean', 'var'\]"):
        keras.variables(weights, "norm")
    assert values(keras.variables(weights, "norm", center=True)) == {"params": BATCH_NORM["params"]}


@pytest.mark.parametrize(("saved", "loaded"), [(7, 7), (2**40, 2**31 - 1)])
def test_chainer_count(saved, loaded):
    weights = checkpoint("bn/avg_mean bn/avg_var") | {"bn/N": np.array(saved)}
    count = chainer.variables(weights, "/bn", count_for="linen")["finetune"]["count"]
    assert (count.item(), count.dtype) == (loaded, np.int32)


def test_count_errors():
    with pytest.raises(KeyError, match=r"needs 'bn.num_batches_tracked'"):
        torch.variables(checkpoint(STATE_DICT), "bn", count_for="nnx")
    with pytest.raises(ValueError, match="count_for is True"):
        torch.variables(checkpoint(STATE_DICT), "bn", count_for=True)


@pytest.mark.parametrize(
    ("source", "key"),
    [(torch, "weight"), (chainer, "gamma"), (caffe2, "s"), (keras, "gamma"), (onnx, "scale")],
)
def test_shape_drops_axes_of_size_1(source, key):
    weights = {key: np.float32([1, 2, 3]).reshape(1, 3, 1, 1)}
    assert source.variables(weights, shape=3)["params"]["scale"].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"does not fit shape=\(6,\)"):
        source.variables(weights, shape=6)
