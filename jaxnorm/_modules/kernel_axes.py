"""Which axes of a kernel are its output features, as its layer tells, in linen and NNX."""

from typing import Any, Literal

import numpy as np
from flax import linen as nn

from jaxnorm._backends.spec import Axes
from jaxnorm._core.checks import AxesLike
from jaxnorm._modules.bridges import loaded_nnx

FeatureAxes = AxesLike | Literal["auto"] | None


def is_auto(wrapper: Any) -> bool:
    return isinstance(wrapper.feature_axes, str) and wrapper.feature_axes == "auto"


def output_axes(wrapper: Any, path: str, rank: int, layers: list[Any]) -> Axes:
    """Of the kernel at `path`, which belongs to one of `layers`.

    They are all that the layer does not sum over, so the axis of a stack of layers is one too.
    """
    answers = {_summed_axes(layer, rank) for layer in layers}
    if not answers and rank <= 2:
        return (rank - 1,)
    summed = answers.pop() if len(answers) == 1 else None
    if summed is None:
        raise ValueError(
            f"{type(wrapper).__name__}: it cannot tell which axes of {path} are the output "
            "features, since that layer is behind a bridge, is not called, or gets its einsum_str "
            "in the call. Pass feature_axes, such as -1 for Dense and Conv."
        )
    return tuple(axis for axis in range(rank) if axis - rank not in summed)


def _is_a(layer: Any, *names: str) -> bool:
    classes = (getattr(api, name, None) for api in (nn, loaded_nnx()) for name in names)
    return isinstance(layer, tuple(filter(None, classes)))


def _summed_axes(layer: Any, rank: int) -> Axes | None:
    """Counted from the end, or `None` if they are not known."""
    if _is_a(layer, "Dense", "Linear", "ConvLocal"):
        return (-2,)
    if _is_a(layer, "DenseGeneral", "LinearGeneral"):
        outputs = np.size(layer.features if isinstance(layer, nn.Module) else layer.out_features)
        return tuple(range(-outputs - np.size(layer.axis), -outputs))
    if _is_a(layer, "Conv", "ConvTranspose"):
        window = range(-2 - np.size(layer.kernel_size), -2)
        return *window, -1 if getattr(layer, "transpose_kernel", False) else -2
    if _is_a(layer, "Einsum"):
        return None if layer.einsum_str is None else _contracted(layer.einsum_str, rank)
    return tuple(range(-rank, -1))  # any other layer is taken to follow Flax's convention


def _contracted(equation: str, rank: int) -> Axes:
    operands, _, result = equation.replace(" ", "").partition("->")
    first, dots, last = operands.split(",")[1].rpartition("...")
    letters = first + "." * (rank - len(first + last)) + last if dots else last
    return tuple(i - len(letters) for i, name in enumerate(letters) if name not in result + ".")
