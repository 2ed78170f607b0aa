"""A real checkpoint of Llama's architecture, against its formula in PyTorch."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from porting_support import run_linen
from support import assert_close, draw

from jaxnorm import porting

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def llama_norm(x, weight, epsilon):
    wide = x.float()
    normalized = wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return weight.to(x.dtype) * normalized.to(x.dtype)


@pytest.mark.slow
def test_every_norm_of_smollm2():
    torch = pytest.importorskip("torch")
    safetensors = pytest.importorskip("safetensors")
    hub = pytest.importorskip("huggingface_hub")
    config = json.loads(Path(hub.hf_hub_download(MODEL, "config.json")).read_text())
    width, epsilon = config["hidden_size"], config["rms_norm_eps"]
    full = porting.torch.rms_norm(width, eps=epsilon)
    half = full | {"dtype": jnp.bfloat16, "cast_before_scale": True}
    agreement = {}
    with safetensors.safe_open(hub.hf_hub_download(MODEL, "model.safetensors"), "pt") as weights:
        keys = weights.keys()
        norms = [key.removesuffix(".weight") for key in keys if "norm" in key]
        assert len(norms) == 2 * config["num_hidden_layers"] + 1
        for seed, norm in enumerate(norms):
            variables = porting.torch.variables(weights, norm)
            weight = weights.get_tensor(f"{norm}.weight")
            x = np.array(draw(seed, (2, 32, width), mean=0.5, spread=2))

            y, _ = run_linen("rms_norm", full, variables, x)
            assert_close(y, llama_norm(torch.tensor(x), weight, epsilon).numpy())

            y, _ = run_linen("rms_norm", half, variables, x.astype(jnp.bfloat16))
            expected = llama_norm(torch.tensor(x).bfloat16(), weight, epsilon)
            bits = np.asarray(y).view(np.int16), expected.view(torch.int16).numpy()
            agreement[norm] = np.mean(bits[0] == bits[1])
    shares = list(agreement.values())
    print(f"{len(shares)} norms agree on {np.mean(shares):.4%} of bits, at worst {min(shares):.4%}")
    assert min(shares) >= 0.99, agreement
