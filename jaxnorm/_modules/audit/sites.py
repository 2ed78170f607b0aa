"""What an audit notes about a layer while the model is traced."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxnorm._core.trees import split_arrays
from jaxnorm._modules.audit.recognition import Alone
from jaxnorm._modules.audit.report import Status
from jaxnorm._modules.bridges import Path
from jaxnorm._modules.patching import Adapter, Adapters

_retrace = jax.make_user_context(None)  # a new value gets past jit's cache


class Finding(NamedTuple):
    """What `patch` does with a layer. A hand-written one has none until it has been read."""

    status: Status
    reason: str
    is_replaced: bool = False


ADAPTED = Finding("adapted", "by your adapter", is_replaced=True)
PATCHED = Finding("patched", "one of Flax's norms", is_replaced=True)
ALREADY_OURS = Finding("patched", "it is jaxnorm's already")
WRAPPER = Finding("kept", "patch leaves weight wrappers, so import this one from jaxnorm")


def is_ours(cls: type) -> bool:
    return str(getattr(cls.__call__, "__module__", "")).startswith("jaxnorm.")


def is_named_norm(cls: type) -> bool:
    return "norm" in cls.__name__.lower()


def are_vectors(variables: Iterable[Any]) -> bool:
    return all(sum(n != 1 for n in getattr(v, "shape", ())) <= 1 for v in variables)


def types_of(tree: Any) -> Any:
    """`tree`, with a `ShapeDtypeStruct` for each array."""
    arrays, rebuild = split_arrays(tree)
    return rebuild([jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays])


class Call(NamedTuple):
    """One call of a layer, free of the trace in which it was seen."""

    types: tuple[Any, Any, Any]  # of the variables, the args and the kwargs
    alone: Callable[[Adapters | None], Alone]  # the layer patched, or as it is for None
    axis_name: Any


@dataclass
class Site:
    """A layer at its place in the model."""

    type: type
    finding: Finding | None
    recognizer: Adapter  # the adapter for recognized layers, in this layer's API
    calls: list[Call] = field(default_factory=list)
    has_children: bool = False


@dataclass
class Survey:
    """The layers that have been seen so far."""

    adapters: Adapters
    sites: dict[Path, Site] = field(default_factory=dict)
    root: Path = ()  # of the linen model that is running

    def trace(self, function: Callable[..., Any], *args: Any) -> None:
        """Calls `function` on the types of `args`."""
        arrays, rebuild = split_arrays(args)

        def run(arrays: list[Any]) -> None:
            function(*rebuild(arrays))

        token = current.set(self)
        try:
            with _retrace(object()):
                jax.eval_shape(run, arrays)
        finally:
            current.reset(token)

    @contextmanager
    def at(self, root: Path) -> Iterator[None]:
        outer, self.root = self.root, root
        try:
            yield
        finally:
            self.root = outer


current: ContextVar[Survey | None] = ContextVar("current", default=None)
