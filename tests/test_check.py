"""`python -m jaxnorm --check` finds what is wrong, and goes on after what fails."""

import sys
import tomllib
from pathlib import Path

import jax
import pytest

from jaxnorm.__main__ import main
from jaxnorm._backends.cpu import calls
from jaxnorm._check import accuracy, speed, verdict
from jaxnorm._functional import stats
from jaxnorm._fuse import roots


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
    assert "all results are right, and 4 calls failed to compile or to run. Use the xla" in output


def test_a_fault_of_the_device_loses_no_finding(one_layer, monkeypatch, capsys):
    def fail(*args, **kwargs):
        raise RuntimeError("illegal address")

    def fault(*args):
        monkeypatch.setattr(jax, "device_put", fail)
        fail()

    monkeypatch.setattr(calls, "run_norm", fault)
    assert verdict.run(["xla", "cpu"]) == 1
    output = capsys.readouterr().out
    assert "| Layer | Shape | xla | autodiff |" in output and "| layer_norm |" in output
    assert "FAILED: layer_norm of float32[77, 1000] on the cpu backend" in output
    assert "the check ended early" in output


def test_wrong_running_statistics_are_found_in_each_dtype(monkeypatch):
    monkeypatch.setattr(accuracy, "CASES", [c for c in accuracy.CASES if "norm's" in c.name][:1])
    monkeypatch.setattr(stats, "blend", lambda before, batch, rate: batch)
    jax.clear_caches()
    accuracy.check({"xla": (faults := accuracy.Faults())})
    jax.clear_caches()
    assert len(faults.wrong) == 3 and "of float16" in faults.wrong[2]


@pytest.mark.exhaustive
def test_a_fuse_that_finds_nothing_is_reported(monkeypatch):
    monkeypatch.setattr(accuracy, "CASES", [c for c in accuracy.CASES if "fuse" in c.name][:1])
    monkeypatch.setattr(roots, "squared_value", lambda step: None)
    accuracy.check({"xla": (faults := accuracy.Faults())})
    assert len(faults.broken) == 3 and "LayerNorm has no norm to fuse" in faults.broken[0]


def test_the_race_is_in_float32_in_64_bit_mode(x64, monkeypatch):
    dtypes = set()

    def compile_step(layer, backend, arrays):
        dtypes.update(array.dtype.name for array in arrays)
        return lambda *arrays: None

    monkeypatch.setattr(speed, "compile_step", compile_step)
    next(speed.measure({}))
    assert dtypes == {"float32"}


def test_a_broken_nnx_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["jaxnorm"])
    monkeypatch.delitem(sys.modules, "jaxnorm.nnx", raising=False)
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    assert main() == 0
    assert 'pip install --upgrade flax "jax!=0.12.2"' in capsys.readouterr().out


def test_the_examples_get_a_jax_on_which_nnx_works():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert "jax!=0.12.2" in project["optional-dependencies"]["examples"]
