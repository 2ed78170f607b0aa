"""Ports a pretrained PyTorch ResNet-18 to Flax, folds its batch norms and classifies a photo.

The weights are timm/resnet18.a1_in1k (Wightman, Touvron and Jégou 2021, arXiv 2110.00476;
Apache 2.0), a download of 47 MB from Hugging Face. The default photo is scikit-learn's
china.jpg (danielbuechele on Flickr, CC BY 2.0). If PyTorch is installed, the logits and the
running statistics after a training step are compared with its own.
"""

import json
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np
from _flags import new_parser
from flax import linen as nn
from huggingface_hub import hf_hub_download
from jax import Array
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import jaxnorm
from jaxnorm import porting
from jaxnorm.linen import BatchNorm

MODEL = "timm/resnet18.a1_in1k"
LABELS_FROM = "microsoft/resnet-50"  # timm's repository does not name the ImageNet classes
NORM = porting.torch.batch_norm()
TOLERANCE = 1e-3

Weights = dict[str, np.ndarray]


class ResNet18(nn.Module):
    """Channels-last. Its layers have the names that they have in the state dict."""

    folded: bool = False

    @nn.compact
    def __call__(self, x: Array, *, training: bool = False) -> Array:
        def conv_norm(x: Array, name: str, width: int, size: int, stride: int = 1) -> Array:
            conv = nn.Conv(width, (size, size), stride, size // 2, use_bias=self.folded, name=name)
            if self.folded:
                return conv(x)
            return BatchNorm(not training, name=norm_after(name), **NORM)(conv(x))

        x = nn.relu(conv_norm(x, "conv1", 64, 7, stride=2))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for i, width in enumerate([64, 64, 128, 128, 256, 256, 512, 512]):
            block, stride = f"layer{i // 2 + 1}.{i % 2}", width // x.shape[-1]
            y = nn.relu(conv_norm(x, f"{block}.conv1", width, 3, stride))
            y = conv_norm(y, f"{block}.conv2", width, 3)
            if stride > 1:
                x = conv_norm(x, f"{block}.downsample.0", width, 1, stride)
            x = nn.relu(x + y)
        return nn.Dense(1000, name="fc")(x.mean((1, 2)))


def norm_after(conv: str) -> str:
    return conv.replace("conv", "bn").replace("downsample.0", "downsample.1")


def convolutions(weights: Weights) -> list[str]:
    return [key.removesuffix(".weight") for key, array in weights.items() if array.ndim == 4]


def port(weights: Weights) -> Any:
    """The variables of `ResNet18()`, from a state dict."""
    params = {"fc": {"kernel": weights["fc.weight"].T, "bias": weights["fc.bias"]}}
    batch_stats = {}
    for conv in convolutions(weights):
        params[conv] = {"kernel": weights[f"{conv}.weight"].transpose(2, 3, 1, 0)}  # from OIHW
        norm = norm_after(conv)
        layer = porting.torch.variables(weights, norm)
        params[norm], batch_stats[norm] = layer["params"], layer["batch_stats"]
    return {"params": params, "batch_stats": batch_stats}


def fold(convs: list[str], variables: Any) -> Any:
    """The variables of `ResNet18(folded=True)`."""
    params = variables["params"]
    folded = {"fc": params["fc"]}
    for conv in convs:
        norm = norm_after(conv)
        stats = jaxnorm.RunningStats(**variables["batch_stats"][norm], count=0)
        kernel, bias = jaxnorm.fold_batch_norm(
            params[conv]["kernel"], None, **params[norm], stats=stats, epsilon=NORM["epsilon"]
        )
        folded[conv] = {"kernel": kernel, "bias": bias}
    return {"params": folded}


def load_photo(path: Path | None) -> np.ndarray:
    """A batch of one 224 x 224 image, prepared as the model's configuration says."""
    if path is None:
        from sklearn.datasets import load_sample_image

        photo = Image.fromarray(load_sample_image("china.jpg"))
    else:
        photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    square = ImageOps.fit(photo, (236, 236), Image.Resampling.BICUBIC)
    pixels = np.asarray(ImageOps.crop(square, 6)) / 255
    return ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[None].astype(np.float32)


def download() -> tuple[Weights, dict[str, str]]:
    """The state dict and the names of the classes."""
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    config = json.loads(Path(hf_hub_download(LABELS_FROM, "config.json")).read_bytes())
    return weights, config["id2label"]


def compare(weights: Weights, variables: Any, images: np.ndarray, logits: Array) -> dict[str, Any]:
    """The largest differences from PyTorch."""
    from _torch_resnet import resnet18

    expected, _ = resnet18(weights, images, training=False)
    folded = jax.jit(partial(fold, convolutions(weights)))(variables)
    folded_logits = jax.jit(ResNet18(folded=True).apply)(folded, images)

    batch = np.concatenate([images, images[:, :, ::-1]])  # the photo and its mirror image
    step = jax.jit(partial(ResNet18().apply, training=True, mutable="batch_stats"))
    ours = step(variables, batch)[1]["batch_stats"]
    theirs = port(resnet18(weights, batch, training=True)[1])["batch_stats"]
    errors = jax.tree.map(
        lambda a, b: np.abs(a - b).max() / np.abs(b).max(), *jax.device_get((ours, theirs))
    )
    return {
        "logits": np.abs(logits - expected).max(),
        "logits after folding": np.abs(folded_logits - expected).max(),
        "running statistics after a training step, relative": np.max(jax.tree.leaves(errors)),
    }


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--image", type=Path, help="a photo, if not scikit-learn's china.jpg")
    args = parser.parse_args()
    try:
        images = load_photo(args.image)
    except OSError as error:
        parser.error(f"--image must be a photo that can be read: {error}")
    try:
        weights, labels = download()
    except OSError as error:
        sys.exit(f"error: cannot get {MODEL} and its labels from Hugging Face: {error}")

    variables = port(weights)
    logits = jax.jit(ResNet18().apply)(variables, images)
    probabilities = np.asarray(nn.softmax(logits[0]))
    for index in np.argsort(-probabilities)[:3]:
        print(f"{probabilities[index]:6.1%}  {labels[str(index)]}")

    if find_spec("torch") is None:
        print("PyTorch is not installed, so the comparison with it was skipped.")
        return
    differences = compare(weights, variables, images, logits)
    for name, difference in differences.items():
        print(f"largest difference from PyTorch, {name}: {difference:.1e}")
    if not all(difference <= TOLERANCE for difference in differences.values()):
        sys.exit(f"error: a difference is above {TOLERANCE}")


if __name__ == "__main__":
    with jax.default_matmul_precision("highest"):  # GPUs and TPUs would round
        main()
