"""`python -m jaxnorm --check` finds what is wrong, and goes on after what fails."""

import jax
import pytest

from jaxnorm._backends.cpu import calls
from jaxnorm._check import accuracy, speed, verdict


@pytest.fixture
def one_layer(kernels, monkeypatch):
    monkeypatch.setattr(accuracy, "CASES", accuracy.CASES[:1])
    monkeypatch.setattr(speed, "RACES", speed.RACES[:1])
    monkeypatch.setattr(speed, "_ROUNDS", 1)
    yield
    jax.clear_caches()  # they hold what was lowered with the broken kernel


def test_a_wrong_gradient_is_named_and_fails(one_layer, monkeypatch, capsys):
    def wrong(*args, run=calls.run_norm):
        return {name: a * 1.001 if name == "dscale" else a for name, a in run(*args).items()}

    monkeypatch.setattr(calls, "run_norm", wrong)
    assert verdict.run(["xla", "cpu"]) == 1
    output = capsys.readouterr().out
    assert (
        "WRONG: layer_norm of float32[77, 1000] on the cpu backend: dscale is off by 1.0e-03"
        in output
    )
    assert "Verdict: some results are WRONG. Use the xla backend" in output


def test_a_backend_that_fails_to_compile_stops_no_other(one_layer, monkeypatch, capsys):
    def broken(*args):
        raise RuntimeError("no assembler")

    monkeypatch.setattr(calls, "run_norm", broken)
    assert verdict.run(["xla", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "on the cpu backend: RuntimeError: no assembler" in output
    assert "all results are right, and 3 calls failed to compile or to run. Use the xla" in output
