import re
from functools import partial

import jax
import numpy as np
import pytest
from examples_support import call_main, load, refusal
from flax import serialization

import jaxnorm

example = load("train_digits")
FUNCTIONS = {
    "batch": "batch_norm",
    "lrn": "local_response_norm",
    "renorm": "batch_renorm",
    "layer": "layer_norm",
}


def test_default_run_reaches_97_percent(tmp_path, capsys):
    call_main(example, "--checkpoint", tmp_path / "kept")
    output = capsys.readouterr().out
    assert re.findall(r"^(\w+) \(.*: \w+ backend", output, re.M) == list(FUNCTIONS.values())
    assert float(re.fullmatch(r"test accuracy: (\d+\.\d)%", output.splitlines()[-1])[1]) >= 97
    saved = serialization.msgpack_restore((tmp_path / "kept" / "digits.msgpack").read_bytes())
    assert saved["batch_stats"]["BatchRenorm_0"]["count"] == saved["step"] > 0


@pytest.mark.parametrize("norm", ["renorm", "lrn"])
def test_one_kind_of_layer_with_or_without_state(norm):
    images, labels = np.zeros((4, 8, 8, 1), np.float32), np.zeros(4, np.int32)
    state = jax.eval_shape(partial(example.initialize, example.CNN((norm,) * 4), 1), 0, images)
    choices = jaxnorm.explain(example.train_step, state, images, labels)
    assert [choice.layer for choice in choices] == [FUNCTIONS[norm]] * 4


@pytest.mark.parametrize(
    "flags", [("--steps", 0), ("--seed", -1), ("--norm", "none"), ("--checkpoint", __file__)]
)
def test_bad_flags(flags, capsys):
    assert flags[0] in refusal(example, capsys, *flags)
