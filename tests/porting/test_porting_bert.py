"""BERT's checkpoint, whose norms have a `gamma` and a `beta`."""

import numpy as np
import pytest
from porting_support import run_linen
from support import assert_close, draw

from jaxnorm import porting

NORMS = [
    "bert.embeddings.LayerNorm",
    *(f"bert.encoder.layer.{i}.attention.output.LayerNorm" for i in range(12)),
    *(f"bert.encoder.layer.{i}.output.LayerNorm" for i in range(12)),
    "cls.predictions.transform.LayerNorm",
]


def test_names():
    weights = {}
    for i, norm in enumerate(NORMS):
        weights[f"{norm}.gamma"], weights[f"{norm}.beta"] = np.float32([[i], [-i]])
    for i, norm in enumerate(NORMS):
        expected = {"params": {"scale": np.float32([i]), "bias": np.float32([-i])}}
        assert_close(porting.torch.variables(weights, norm), expected, 0)


@pytest.mark.slow
def test_every_norm_of_the_real_checkpoint():
    torch = pytest.importorskip("torch")
    safetensors = pytest.importorskip("safetensors")
    hub = pytest.importorskip("huggingface_hub")
    path = hub.hf_hub_download("google-bert/bert-base-uncased", "model.safetensors")
    x = np.array(draw(0, (2, 5, 768), mean=0.5, spread=2))
    options = porting.torch.layer_norm(768, eps=1e-12)
    with safetensors.safe_open(path, "pt") as weights:
        keys = weights.keys()
        assert {key.rpartition(".")[0] for key in keys if "LayerNorm" in key} == set(NORMS)
        for norm in NORMS:
            gamma, beta = (weights.get_tensor(f"{norm}.{name}") for name in ("gamma", "beta"))
            expected = torch.nn.functional.layer_norm(torch.tensor(x), [768], gamma, beta, 1e-12)
            y, _ = run_linen("layer_norm", options, porting.torch.variables(weights, norm), x)
            assert_close(y, expected.numpy())
