"""What the default device says of itself. A machine without a card lowers programs for an H100."""

from typing import Any

import jax


def _attribute(name: str, of_an_h100: Any) -> Any:
    device = jax.local_devices()[0]
    try:
        return getattr(device, name)
    except AttributeError:
        if device.platform == "gpu":
            raise
        return of_an_h100


def compute_capability() -> str:
    return _attribute("compute_capability", "9.0")


def multiprocessors() -> int:
    return _attribute("core_count", 132)


def shared_memory() -> int:
    """The bytes that one block may ask for. A multiprocessor has no more for all its blocks."""
    return _attribute("shared_memory_per_block_optin", 227 * 1024)
