import gzip
import re

import jax
import numpy as np
import pytest
from examples_support import call_main, load, refusal

example = load("renorm_vs_batchnorm")


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture
def data(tmp_path):
    """Each class is a noisy copy of a random image. One split is gzipped and one is not."""
    rng = np.random.default_rng(0)
    labels, patterns = np.arange(60, dtype=np.uint8) % 10, rng.integers(200, size=(10, 28, 28))
    for split, suffix, pack in [("train", ".gz", gzip.compress), ("t10k", "", bytes)]:
        images = (patterns[labels] + rng.integers(50, size=(60, 28, 28))).astype(np.uint8)
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(images)))
        (tmp_path / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(labels)))
    return tmp_path


def test_quick_run(data, capsys, monkeypatch):
    # To compile little: one batch size, and the quicker random generator.
    monkeypatch.setattr(example, "BATCHINGS", [b for b in example.BATCHINGS if b.size == 32])
    with jax.default_prng_impl("rbg"):
        call_main(example, "--data", data, "--steps", 400, "--seeds", 1, "--plot", data / "p.png")
    accuracies = [float(text) for text in re.findall(r"norm ([\d.]+)%", capsys.readouterr().out)]
    assert len(accuracies) == 4
    assert min(accuracies[:2]) > 90  # both layers, on random batches
    assert (data / "p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("batching", [b for b in example.BATCHINGS if b.labels], ids=str)
def test_batches_hold_few_labels(batching):
    labels = np.random.default_rng(0).integers(10, size=200)
    batches = example.draw_batches(0, batching, labels, steps=1000)
    assert len(np.unique(batches)) == len(labels)
    for batch in labels[batches]:
        counts = np.unique(batch, return_counts=True)[1]
        assert list(counts) == [batching.size // batching.labels] * batching.labels


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-images-idx3-ubyte.gz", b"not gzip", "cannot read"),
        ("t10k-images-idx3-ubyte", idx(np.zeros((60, 28, 28), np.uint8))[:-1], "cannot read"),
        ("t10k-labels-idx1-ubyte", b"text", "not an IDX file"),
        ("t10k-labels-idx1-ubyte", idx(np.zeros(3, np.uint8)), "10 classes"),
    ],
    ids=["gzip", "truncated", "header", "count"],
)
def test_bad_files(name, content, message, data, capsys):
    (data / name).write_bytes(content)
    assert message in refusal(example, capsys, "--data", data)


@pytest.mark.parametrize("flags", [("--steps", 30), ("--plot", "p.txt"), ("--data", __file__)])
def test_bad_flags(flags, capsys):
    assert flags[0] in refusal(example, capsys, *flags)
