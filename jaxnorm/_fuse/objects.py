"""Walks, copies and compares the Python objects that a call is given, pytrees or not."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol, TypeGuard

import jax
import numpy as np
from jax.core import Tracer


class Guarded(Protocol):
    """The contents of a `node`, such as an NNX module, that only its own trace may change."""

    node: Any

    def twin(self) -> Any:
        """A shallow copy of the node, which the current trace may change."""

    def check(self) -> None:
        """Raises unless the current trace may change the node."""

    def copy(self) -> dict[Any, Any]: ...
    def __setitem__(self, key: Any, value: Any) -> None: ...
    def __delitem__(self, key: Any) -> None: ...


@functools.singledispatch
def guarded(node: Any) -> Any:
    """A `Guarded`, for the classes that are registered here, and otherwise None."""
    return None


Store = dict[Any, Any] | list[Any] | Guarded  # what can be assigned to: attributes are a dict
Images = dict[int, tuple[Any, Any]]  # by its id, an object and what it is replaced by

_ATOMS = (Tracer, jax.Array, np.ndarray, str, bytes, int, float, type, ModuleType, FunctionType)


def _children(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """Of a node of a pytree, with a function that makes its like. A dict keeps its order."""
    if type(node) is dict:
        return list(node.values()), lambda values: dict(zip(node, values, strict=True))
    if isinstance(node, _ATOMS):
        return None
    children, structure = jax.tree.flatten(node, lambda child: child is not node)
    is_leaf = len(children) == 1 and children[0] is node
    return None if is_leaf else (children, functools.partial(jax.tree.unflatten, structure))


def mapped(node: Any, on_leaf: Callable[[Any], Any], images: Images) -> Any:
    """Like `jax.tree.map`, but a node stays the same object unless it is guarded or has changed."""
    if id(node) in images:
        return images[id(node)][1]
    if store := guarded(node):
        twin, contents = store.twin(), store.copy()
        images[id(node)] = node, twin
        new = {key: mapped(value, on_leaf, images) for key, value in contents.items()}
        Change.between(guarded(twin), contents, new).apply()
        return twin
    if (found := _children(node)) is None:
        return on_leaf(node)
    images[id(node)] = node, node
    children = [mapped(child, on_leaf, images) for child in found[0]]
    if any(map(operator.is_not, children, found[0])):
        images[id(node)] = node, found[1](children)
    return images[id(node)][1]


def store_of(node: Any) -> Store | None:
    if isinstance(node, dict | list):
        return node
    if isinstance(node, _ATOMS):
        return None
    attributes = getattr(node, "__dict__", None)
    return guarded(node) or (attributes if isinstance(attributes, dict) else None)


def id_of(store: Store | None) -> int:
    return id(store.node if is_guarded(store) else store)


def is_guarded(store: Store | None) -> TypeGuard[Guarded]:
    return not (store is None or isinstance(store, dict | list))


def contents_of(store: Store) -> dict[Any, Any]:
    if isinstance(store, list):
        return dict(enumerate(store))
    return dict(store) if isinstance(store, dict) else store.copy()


def reachable(roots: Iterable[Any], known: Iterable[int] = ()) -> dict[int, Any]:
    """By its id, every object that these hold in any way, up to the `known` ones."""
    pending, known, found = list(roots), set(known), {}
    while pending:
        if id(node := pending.pop()) in found or id(node) in known:
            continue
        found[id(node)] = node
        if isinstance(node, MethodType):
            pending.append(node.__self__)
        elif isinstance(node, functools.partial):
            pending += [node.func, *node.args, *node.keywords.values()]
        if (store := store_of(node)) is not None:
            pending += contents_of(store).values()
        if store is not node and not is_guarded(store) and (children := _children(node)):
            pending += children[0]
    return found


def holds_arrays(node: Any) -> bool:
    return any(isinstance(held, jax.Array | np.ndarray) for held in reachable([node]).values())


class Change(NamedTuple):
    """Assignments to a store, and deletions from it."""

    store: Store
    assigned: dict[Any, Any]
    deleted: list[Any]

    @staticmethod
    def between(store: Store, old: dict[Any, Any], new: dict[Any, Any]) -> "Change":
        assigned = {key: new[key] for key in new if key not in old or old[key] is not new[key]}
        return Change(store, assigned, [key for key in old if key not in new])

    def apply(self) -> None:
        for key in reversed(self.deleted):
            del self.store[key]
        for key, value in self.assigned.items():
            if isinstance(self.store, list) and key == len(self.store):
                self.store.append(value)
            else:
                self.store[key] = value


class Snapshot:
    """The state of all that a call is given."""

    def __init__(self, call: Any) -> None:
        self.objects = reachable([call])
        stores = (store_of(node) for node in self.objects.values())
        self._stores = [(store, contents_of(store)) for store in stores if store is not None]
        # No assignment to these can be repeated.
        sealed = (node for node in self.objects.values() if store_of(node) is None)
        nodes = (node for node in sealed if not isinstance(node, tuple) and _children(node))
        self._sealed = [(node, _tracers_in(node)) for node in nodes]

    def take_back(self, copies: Collection[int]) -> list[Change]:
        """Undoes the changes since, and returns them. `copies` are the ids of the copied stores.

        Changes to other stores stand if none holds a tracer: another thread may have made them.
        """
        found = [Change.between(store, old, contents_of(store)) for store, old in self._stores]
        found = [change for change in found if change.assigned or change.deleted]
        stored = reachable(change.assigned for change in found if id_of(change.store) not in copies)
        if not any(isinstance(node, Tracer) for node in stored.values()):
            return [change for change in found if id_of(change.store) in copies]
        self.restore()
        return found

    def restore(self) -> None:
        for store, old in self._stores:
            Change.between(store, contents_of(store), old).apply()

    def check_sealed(self) -> None:
        for node, tracers in self._sealed:
            if list(map(id, tracers)) != list(map(id, _tracers_in(node))):
                raise lost_update(node)


def _tracers_in(tree: Any) -> list[Tracer]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Tracer)]


def lost_update(node: Any) -> TypeError:
    return TypeError(
        f"fuse: the function changes a {type(node).__name__} in its arguments, and that update "
        "would be lost. Return the new value instead."
    )
