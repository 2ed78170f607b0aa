"""What linen's and NNX's `param_labels` do about parameters that they did not see at work."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxnorm._modules.bridges import Path

UNUSED = "unused"  # a label that never leaves those functions


def refuse_unseen(layers: Mapping[Path, Collection[Any]], fix: str) -> None:
    """Raises if a layer that was not called may be a norm, going by its parameters' names."""
    suspects = [
        "/".join(map(str, path)) or "the model itself"
        for path, names in layers.items()
        if not {"scale", "bias"}.isdisjoint(names) and "kernel" not in names
    ]
    if suspects:
        raise ValueError(
            f"param_labels: {', '.join(suspects)} may be norms, but a parameter shows its role "
            f"only when its layer is called, and these were not. {fix}"
        )
