"""Traces a call, so that the objects that it is given end up as the call itself would leave them.

The function gets copies of its arguments, with tracers for the arrays. Each tracer that it then
returns, or stores in an argument or in its own object, is an output of the jaxpr. Once that has
run, arrays take the tracers' places, and what was stored goes into the original objects.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import ContextVar
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from jaxnorm._core.trees import with_its_object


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

_trace_state: ContextVar[Any] = ContextVar("trace_state", default=None)


def is_in_traced_call() -> bool:
    """Whether a `TracedCall` records what runs now, with no transform in between."""
    return get_opaque_trace_state() == _trace_state.get()


def name_of(fn: Any) -> str:
    name = getattr(fn, "__name__", None)
    return name if isinstance(name, str) else type(fn).__name__


def _as_tree(fn: Any) -> Any:
    """A method or a `partial` as a pytree, so that what it holds is copied like an argument."""
    if type(fn) is functools.partial:
        return jax.tree_util.Partial(operator.call, _as_tree(fn.func), *fn.args, **fn.keywords)
    return with_its_object(fn)


def _is_traced(leaf: Any) -> bool:
    """An array, unless it is of NumPy's integers that JAX would cut to 32 bits."""
    if not isinstance(leaf, np.ndarray):
        return isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    if leaf.dtype.kind in "iu":
        return np.array_equal(leaf, leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)))
    return leaf.dtype == bool or jnp.issubdtype(leaf.dtype, jnp.inexact)


def _is_abstract(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def _children(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """Of a node of a pytree, with a function that makes its like. A dict keeps its order."""
    if type(node) is dict:
        return list(node.values()), lambda values: dict(zip(node, values, strict=True))
    if isinstance(node, _ATOMS):
        return None
    children, structure = jax.tree.flatten(node, lambda child: child is not node)
    is_leaf = len(children) == 1 and children[0] is node
    return None if is_leaf else (children, functools.partial(jax.tree.unflatten, structure))


def _mapped(node: Any, on_leaf: Callable[[Any], Any], images: Images) -> Any:
    """Like `jax.tree.map`, but a node stays the same object unless it is guarded or has changed."""
    if id(node) in images:
        return images[id(node)][1]
    if store := guarded(node):
        twin, contents = store.twin(), store.copy()
        images[id(node)] = node, twin
        new = {key: _mapped(value, on_leaf, images) for key, value in contents.items()}
        Change.between(guarded(twin), contents, new).apply()
        return twin
    if (found := _children(node)) is None:
        return on_leaf(node)
    images[id(node)] = node, node
    children = [_mapped(child, on_leaf, images) for child in found[0]]
    if any(map(operator.is_not, children, found[0])):
        images[id(node)] = node, found[1](children)
    return images[id(node)][1]


def _store_of(node: Any) -> Store | None:
    if isinstance(node, dict | list):
        return node
    if isinstance(node, _ATOMS):
        return None
    attributes = getattr(node, "__dict__", None)
    return guarded(node) or (attributes if isinstance(attributes, dict) else None)


def _id_of(store: Store | None) -> int:
    return id(store.node if _is_guarded(store) else store)


def _is_guarded(store: Store | None) -> TypeGuard[Guarded]:
    return not (store is None or isinstance(store, dict | list))


def _contents(store: Store) -> dict[Any, Any]:
    if isinstance(store, list):
        return dict(enumerate(store))
    return dict(store) if isinstance(store, dict) else store.copy()


def _reachable(roots: Iterable[Any], known: Iterable[int] = ()) -> dict[int, Any]:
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
        if (store := _store_of(node)) is not None:
            pending += _contents(store).values()
        if store is not node and not _is_guarded(store) and (children := _children(node)):
            pending += children[0]
    return found


def holds_arrays(node: Any) -> bool:
    return any(isinstance(held, jax.Array | np.ndarray) for held in _reachable([node]).values())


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


class _Snapshot:
    """The state of all that a call is given."""

    def __init__(self, call: Any) -> None:
        self.objects = _reachable([call])
        stores = (_store_of(node) for node in self.objects.values())
        self._stores = [(store, _contents(store)) for store in stores if store is not None]
        # No assignment to these can be repeated.
        sealed = (node for node in self.objects.values() if _store_of(node) is None)
        nodes = (node for node in sealed if not isinstance(node, tuple) and _children(node))
        self._sealed = [(node, _tracers_in(node)) for node in nodes]

    def take_back(self, copies: Collection[int]) -> list[Change]:
        """Undoes the changes since, and returns them. `copies` are the ids of the copied stores.

        Changes to other stores stand if none holds a tracer: another thread may have made them.
        """
        found = [Change.between(store, old, _contents(store)) for store, old in self._stores]
        found = [change for change in found if change.assigned or change.deleted]
        stored = _reachable(
            change.assigned for change in found if _id_of(change.store) not in copies
        )
        if not any(isinstance(node, Tracer) for node in stored.values()):
            return [change for change in found if _id_of(change.store) in copies]
        self.restore()
        return found

    def restore(self) -> None:
        for store, old in self._stores:
            Change.between(store, _contents(store), old).apply()

    def check_sealed(self) -> None:
        for node, tracers in self._sealed:
            if list(map(id, tracers)) != list(map(id, _tracers_in(node))):
                raise _lost_update(node)


def _tracers_in(tree: Any) -> list[Tracer]:
    return [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Tracer)]


def _lost_update(node: Any) -> TypeError:
    return TypeError(
        f"fuse: the function changes a {type(node).__name__} in its arguments, and that update "
        "would be lost. Return the new value instead."
    )


class TracedCall:
    """`fn(*args, **kwargs)` as a `jaxpr` of the `arrays`. Until `finish`, no object has changed."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._call = _as_tree(fn), (args, kwargs)
        self.arrays: list[Any] = []
        self._copied(self._collect, {})
        trace = functools.partial(self._trace)
        trace.__name__ = name_of(fn)  # type: ignore[attr-defined]
        with jax.check_tracer_leaks(False):  # this object holds them on purpose, until `finish`
            self.jaxpr = jax.make_jaxpr(trace)(*self.arrays)

    def _collect(self, array: Any) -> Any:
        self.arrays.append(array)
        return array

    def _copied(self, replace: Callable[[Any], Any], images: Images) -> tuple[Any, Any]:
        """The call, with its inputs replaced. A function's own arrays are constants to it."""
        fn, arguments = self._call
        arguments = _mapped(arguments, lambda a: replace(a) if _is_traced(a) else a, images)
        return _mapped(fn, lambda a: replace(a) if _is_abstract(a) else a, images), arguments

    def _trace(self, *tracers: Tracer) -> list[Tracer]:
        copies: Images = {}
        remaining = iter(tracers)
        call = fn, (args, kwargs) = self._copied(lambda _: next(remaining), copies)
        snapshot = _Snapshot(call)
        # Each object that the function is given stands for its original in all that it leaves.
        self._images: Images = {key: (node, node) for key, node in snapshot.objects.items()}
        self._images |= {id(copy): (copy, node) for node, copy in copies.values()}
        self._images |= {id(t): (t, array) for t, array in zip(tracers, self.arrays, strict=True)}
        shared = {_id_of(_store_of(node)) for node in _reachable([self._call]).values()}
        copied = {_id_of(_store_of(node)) for node in snapshot.objects.values()} - shared
        token = _trace_state.set(get_opaque_trace_state())
        try:
            self._result = fn(*args, **kwargs)
            snapshot.check_sealed()
        except BaseException:
            snapshot.restore()
            raise
        finally:
            _trace_state.reset(token)
        originals = {_id_of(_store_of(copy)): _store_of(node) for node, copy in copies.values()}
        self._changes = []
        for change in snapshot.take_back(copied):
            key = _id_of(change.store)
            store = originals.get(key) if key in copied else change.store
            if store is None:  # a pytree made it for its copy
                raise _lost_update(change.store)
            self._changes.append(change._replace(store=store))
        stored = [change.assigned for change in self._changes]
        left = _reachable([self._result, *stored], known=self._images)
        self._outputs = [node for node in left.values() if isinstance(node, Tracer)]
        return self._outputs

    def finish(self, outputs: Sequence[Any]) -> Any:
        """Makes the call's updates and returns its result, given the outputs of the jaxpr."""
        for change in self._changes:  # all are made, or none
            if _is_guarded(change.store):
                change.store.check()
        for tracer, output in zip(self._outputs, outputs, strict=True):
            array = output if isinstance(output, jax.Array | Tracer) else jnp.asarray(output)
            self._images[id(tracer)] = tracer, array
        for change in self._changes:
            change._replace(assigned=self._real_values(change.assigned)).apply()
        return self._real(self._result)

    def _real(self, node: Any) -> Any:
        return _mapped(node, self._with_real_attributes, self._images)

    def _real_values(self, contents: dict[Any, Any]) -> dict[Any, Any]:
        """A new dict among them is changed in place, since an object out of sight may hold it."""
        for value in contents.values():
            if type(value) is dict and id(value) not in self._images:
                self._images[id(value)] = value, value
                value.update(self._real_values(value))
        return {key: self._real(value) for key, value in contents.items()}

    def _with_real_attributes(self, leaf: Any) -> Any:
        """An object that the function made, and that is no pytree, is changed in place."""
        if store := _store_of(leaf):
            self._images[id(leaf)] = leaf, leaf
            contents = _contents(store)
            Change.between(store, contents, self._real_values(contents)).apply()
        return leaf
