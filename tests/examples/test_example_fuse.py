import re

import pytest
from examples_support import call_main, load, refusal

example = load("fuse_model")


def test_it_fuses_every_norm_and_keeps_the_loss(capsys):
    call_main(example, "--steps", 1)
    output = capsys.readouterr().out
    assert "8 of 8 fused" in output and "speed-up" in output
    written, fused = map(float, re.findall(r"loss ([\d.]+)", output))
    assert fused == pytest.approx(written, rel=1e-5)


def test_it_refuses_to_time_no_steps(capsys):
    assert "at least 1" in refusal(example, capsys, "--steps", 0)
