"""Which backend a call gets: the user's request, the choice, and the report of it."""

import importlib
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnorm._backends.spec import Shape, Spec, WindowSpec

_NAMES = ("auto", "xla", "cpu", "gpu", "autodiff")
_KERNELS_FOR_PLATFORM = {"cpu": "cpu", "cuda": "gpu"}

# These are part of jit's cache key, so a cached function is traced again when they change.
_requested = jax.make_user_context("auto")
_listener = jax.make_user_context(None)


class BackendChoice(NamedTuple):
    """The backend that one call of a layer gets. `explain` returns these.

    Attributes:
        layer: The function's name, such as `"layer_norm"`.
        shape: The shape of its input.
        backend: `"cpu"`, `"gpu"`, `"xla"` or `"autodiff"`.
        reason: Why, in words. The wording may change.
    """

    layer: str
    shape: Shape
    backend: str
    reason: str


@dataclass(eq=False)
class _Note:
    """Where a call writes its choice, which is made only when the program is lowered."""

    shape: Shape
    choice: BackendChoice | None = None


@dataclass(frozen=True)
class Route:
    """The request in force when a layer was called. The backward pass is traced later."""

    layer: str
    requested: str
    note: _Note | None

    def report(self, backend: str, reason: str) -> None:
        if self.note is not None and self.note.choice is None:
            self.note.choice = BackendChoice(self.layer, self.note.shape, backend, reason)

    def refuse(self, reason: str) -> ValueError:
        return ValueError(
            f"{self.layer}: the {self.requested!r} backend cannot serve this call: {reason}. "
            "use_backend('auto') falls back to XLA."
        )


def route(layer: str, x: jax.Array) -> Route:
    """The route of a call that is being made now."""
    if _listener.value is None:
        return Route(layer, _requested.value, None)
    note = _Note(x.shape)
    _listener.value(note)
    return Route(layer, _requested.value, note)


def backend_module(name: str) -> ModuleType:
    return importlib.import_module(f"jaxnorm._backends.{name}")


def choose(
    route: Route, platform: str, op: str, spec: Spec | WindowSpec, operands: Mapping[str, Any]
) -> tuple[str, str]:
    """The backend for an operation that runs whole on one device of `platform`, and why."""
    if route.requested == "xla":
        return "xla", "requested"
    if operands["x"].size == 0:
        return "xla", "the input is empty"
    if route.requested == "cpu" and platform != "cpu":
        raise route.refuse(f"the program is compiled for {platform}")
    if route.requested == "gpu" and platform != "cuda" and not backend_module("gpu").interpreting():
        raise route.refuse(f"it needs an NVIDIA GPU, and the program is compiled for {platform}")
    automatic = route.requested == "auto"
    name = _KERNELS_FOR_PLATFORM.get(platform) if automatic else route.requested
    if name is None:
        return "xla", f"there are no kernels for {platform}"
    kernels = backend_module(name)
    if reason := kernels.refusal(op, spec, operands):
        return "xla", reason
    if not automatic:
        return name, "requested"
    if reason := kernels.objection(op, spec, operands):
        return "xla", reason
    return name, "a kernel covers this layout and dtype"


def use_backend(name: str) -> AbstractContextManager[None]:
    """Selects the backend of the layers that are called, or traced, in a `with` block.

    Args:
        name: `"auto"`, the default, picks a kernel where one applies and is faster, and XLA
            otherwise. `"xla"` serves every call. `"cpu"` and `"gpu"` insist on their kernels
            and raise `ValueError` for a call that those cannot serve. `"autodiff"` is XLA
            without the hand-derived gradients, which `jax.jvp` and `jax.jacfwd` need.

    Example:
        ```python
        import jax, jax.numpy as jnp, jaxnorm

        with jaxnorm.use_backend("autodiff"):
            jacobian = jax.jacfwd(jaxnorm.layer_norm)(jnp.arange(4.0))
        ```
    """
    if name not in _NAMES:
        raise ValueError(f"use_backend: name is {name!r}, but must be one of {_NAMES}.")
    return _requested(name)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[BackendChoice]:
    """Tells which backend each layer in `function(*args, **kwargs)` gets, and why.

    The call is traced and lowered as `jax.jit` would, but not run. Arrays and
    `jax.ShapeDtypeStruct`s among the arguments are traced, and everything else is static.

    Args:
        function: One of the layers, or anything that calls them, such as a training step.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        One choice for each call, in order.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        x = jnp.ones((512, 768))
        (choice,) = jaxnorm.explain(jaxnorm.layer_norm, x, mask=x > 0)
        assert choice.backend == "xla"
        ```
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, traced)}

    def call(arrays: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, (dict(enumerate(leaves)) | arrays).values())
        return function(*args, **kwargs)

    notes: list[_Note] = []
    with _listener(lambda note: notes.append(note)):
        jax.jit(call).lower(arrays)
    return [note.choice for note in notes if note.choice is not None]
