"""Tells the user's source files from those of JAX and its frameworks."""

import functools
import os
import sysconfig
from pathlib import Path

OURS = str(Path(__file__).parents[1]) + os.sep
# A row points at the code that called these packages.
_FRAMEWORKS = {"jax", "jaxnorm", "flax", "haiku", "equinox", "keras", "jaxtyping"}


@functools.cache
def package(file: str) -> str | None:
    """The installed package that a file belongs to. The standard library counts as JAX."""
    if file.startswith(OURS):
        return "jaxnorm"
    parts = Path(file).parts
    for i, part in enumerate(parts[:-1]):
        if part in ("site-packages", "dist-packages"):
            return parts[i + 1]
    return "jax" if file.startswith(sysconfig.get_path("stdlib")) else None


def is_users(file: str | None) -> bool:
    return file is not None and package(file) not in _FRAMEWORKS
