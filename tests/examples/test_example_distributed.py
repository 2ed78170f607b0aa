import os
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from examples_support import command, load, refusal, run
from support import assert_close

example = load("train_distributed")


@pytest.mark.slow
def test_two_processes_equal_one_on_the_whole_batch(tmp_path):
    output = run("train_distributed", "--steps", 10, "--output", tmp_path / "two.npz")
    assert "processes: 2" in output
    one = example.train(jax.sharding.Mesh(jax.devices()[:1], ("data",)), steps=10, batch_size=64)
    assert {"losses", "BatchNorm_0/var", "BatchRenorm_0/mean"} < set(one)
    assert one["losses"][-1] < one["losses"][0] / 1.5
    with np.load(tmp_path / "two.npz") as two:
        assert_close(dict(two), one, 2e-5)


@pytest.mark.parametrize("when", ["starting", pytest.param("training", marks=pytest.mark.slow)])
def test_a_worker_that_dies_ends_the_run(when):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command("train_distributed", "--steps", 10**6), **pipes) as launcher:
        try:
            pids = [int(re.search(r"pid (\d+)", launcher.stdout.readline())[1]) for _ in range(2)]
            if when == "training":
                next(line for line in launcher.stdout if line.startswith("step 10"))
            os.kill(pids[1], signal.SIGKILL)
            _, errors = launcher.communicate(timeout=60)
        finally:
            launcher.terminate()
    assert launcher.returncode == 1
    assert "worker 1 was killed by signal 9, so all workers were stopped" in errors
    with pytest.raises(ProcessLookupError):
        os.kill(pids[0], 0)


def test_a_worker_that_fails_ends_one_that_ignores_sigterm(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # keep pytest's own handlers
    worker = (
        "import signal, sys, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); "
        "time.sleep(600 if sys.argv[-1] == '1' else 0.3); sys.exit(3)"
    )
    with pytest.raises(SystemExit, match="error: worker 0 exited with status 3, so all"):
        example.launch([sys.executable, "-c", worker], 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--batch-size", 63), "multiple of --processes"),
        (("--process-id", 0), "go together"),
        (("--coordinator", "127.0.0.1", "--process-id", 0), "HOST:PORT"),
        (("--coordinator", "127.0.0.1:1", "--process-id", 2), "below --processes"),
        (("--output", f"{__file__}/out.npz"), "folder that exists"),
    ],
)
def test_bad_flags(flags, message, capsys, monkeypatch):
    monkeypatch.delattr(example, "work")  # a flag that slips through connects to nothing
    monkeypatch.delattr(example, "launch")
    assert message in refusal(example, capsys, *flags)
