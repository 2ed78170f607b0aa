import re

import pytest
from examples_support import call_main, load, refusal, run

example = load("port_resnet")


@pytest.mark.slow
def test_matches_pytorch():
    pytest.importorskip("torch")
    differences = re.findall(r"difference from PyTorch.*: (\S+)", run("port_resnet"))
    assert len(differences) == 3
    assert all(float(difference) < 1e-3 for difference in differences)


@pytest.mark.slow
def test_classifies_a_photo_without_pytorch(tmp_path, capsys, monkeypatch):
    from sklearn.datasets import load_sample_image

    photo = example.Image.fromarray(load_sample_image("china.jpg"))
    photo.convert("RGBA").save(tmp_path / "photo.png")
    monkeypatch.setattr(example, "find_spec", lambda name: None)
    call_main(example, "--image", tmp_path / "photo.png")
    output = capsys.readouterr().out
    assert "palace" in output  # among the three most likely classes
    assert "comparison with it was skipped" in output


def test_unreadable_photo(capsys):
    assert "--image" in refusal(example, capsys, "--image", __file__)
