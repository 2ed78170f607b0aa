"""Traces a call, so that the objects that it is given end up as the call itself would leave them.

The function gets copies of its arguments, with tracers for the arrays. Each tracer that it then
returns, or stores in an argument or in its own object, is an output of the jaxpr. Once that has
run, arrays take the tracers' places, and what was stored goes into the original objects.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import get_opaque_trace_state

from jaxnorm._core.trees import with_its_object
from jaxnorm._fuse.objects import (
    Change,
    Images,
    Snapshot,
    contents_of,
    id_of,
    is_guarded,
    lost_update,
    mapped,
    reachable,
    store_of,
)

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
        arguments = mapped(arguments, lambda a: replace(a) if _is_traced(a) else a, images)
        return mapped(fn, lambda a: replace(a) if _is_abstract(a) else a, images), arguments

    def _trace(self, *tracers: Tracer) -> list[Tracer]:
        copies: Images = {}
        remaining = iter(tracers)
        call = fn, (args, kwargs) = self._copied(lambda _: next(remaining), copies)
        snapshot = Snapshot(call)
        # Each object that the function is given stands for its original in all that it leaves.
        self._images: Images = {key: (node, node) for key, node in snapshot.objects.items()}
        self._images |= {id(copy): (copy, node) for node, copy in copies.values()}
        self._images |= {id(t): (t, array) for t, array in zip(tracers, self.arrays, strict=True)}
        shared = {id_of(store_of(node)) for node in reachable([self._call]).values()}
        copied = {id_of(store_of(node)) for node in snapshot.objects.values()} - shared
        token = _trace_state.set(get_opaque_trace_state())
        try:
            self._result = fn(*args, **kwargs)
            snapshot.check_sealed()
        except BaseException:
            snapshot.restore()
            raise
        finally:
            _trace_state.reset(token)
        originals = {id_of(store_of(copy)): store_of(node) for node, copy in copies.values()}
        self._changes = []
        for change in snapshot.take_back(copied):
            key = id_of(change.store)
            store = originals.get(key) if key in copied else change.store
            if store is None:  # a pytree made it for its copy
                raise lost_update(change.store)
            self._changes.append(change._replace(store=store))
        stored = [change.assigned for change in self._changes]
        left = reachable([self._result, *stored], known=self._images)
        self._outputs = [node for node in left.values() if isinstance(node, Tracer)]
        return self._outputs

    def finish(self, outputs: Sequence[Any]) -> Any:
        """Makes the call's updates and returns its result, given the outputs of the jaxpr."""
        for change in self._changes:  # all are made, or none
            if is_guarded(change.store):
                change.store.check()
        for tracer, output in zip(self._outputs, outputs, strict=True):
            array = output if isinstance(output, jax.Array | Tracer) else jnp.asarray(output)
            self._images[id(tracer)] = tracer, array
        for change in self._changes:
            change._replace(assigned=self._real_values(change.assigned)).apply()
        return self._real(self._result)

    def _real(self, node: Any) -> Any:
        return mapped(node, self._with_real_attributes, self._images)

    def _real_values(self, contents: dict[Any, Any]) -> dict[Any, Any]:
        """A new dict among them is changed in place, since an object out of sight may hold it."""
        for value in contents.values():
            if type(value) is dict and id(value) not in self._images:
                self._images[id(value)] = value, value
                value.update(self._real_values(value))
        return {key: self._real(value) for key, value in contents.items()}

    def _with_real_attributes(self, leaf: Any) -> Any:
        """An object that the function made, and that is no pytree, is changed in place."""
        if store := store_of(leaf):
            self._images[id(leaf)] = leaf, leaf
            contents = contents_of(store)
            Change.between(store, contents, self._real_values(contents)).apply()
        return leaf
