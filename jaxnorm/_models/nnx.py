"""NNX. Only the trace that made a module or a variable may change it, so a call gets twins."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from flax import errors, nnx
from flax.nnx.pytreelib import PytreeState

from jaxnorm._fuse.objects import guarded
from jaxnorm._models import classes, pickling
from jaxnorm._models.frameworks import Framework, Function

_VALUE = object()  # a key that no metadata has


class Nnx(Framework):
    models = (nnx.Module,)

    def fuse(self, model: Any) -> Any:
        if isinstance(model, type):
            return _fused_class(model)
        twin: Any = object.__new__(_fused_class(model.__class__))
        # With one dict for both, even a flag on the model itself changes in both.
        object.__setattr__(twin, "__dict__", vars(model))
        return twin

    def parameters(self, model: Any) -> Any:
        """Bare values, since `nnx.Optimizer` needs a label in place of each variable."""
        return nnx.map_state(lambda _, param: param.get_raw_value(), nnx.state(model, nnx.Param))

    def holding(self, model: Any, params: Any) -> AbstractContextManager[Any]:
        twin = nnx.clone(model)
        structure = jax.tree.structure(nnx.state(twin, nnx.Param))
        nnx.update(twin, jax.tree.unflatten(structure, jax.tree.leaves(params)))
        return nullcontext(twin)


@functools.cache
def _fused_class(cls: type) -> type:
    if classes.is_fused(cls):
        return cls
    methods = {name: _plain(fn) for name, fn in classes.fused_methods(cls, nnx.Module).items()}
    fused = classes.subclass(cls, methods, pytree=jax.tree_util.is_tree_node(cls))
    return pickling.fused_classes.add(fused)


def _plain(method: Function) -> Function:
    """`nnx.tabulate` takes only plain functions for methods."""
    return functools.wraps(method, updated=())(lambda *args, **kwargs: method(*args, **kwargs))


@guarded.register(nnx.Pytree)
class _Attributes:
    """Those of a module, an optimizer or an `Rngs`, but for the one that names its trace."""

    def __init__(self, node: nnx.Pytree) -> None:
        self.node = node

    def _states(self) -> dict[str, PytreeState]:
        return {key: value for key, value in vars(self.node).items() if type(value) is PytreeState}

    def twin(self) -> nnx.Pytree:
        twin = classes.as_instance_of(type(self.node), self.node)
        for key, state in self._states().items():
            vars(twin)[key] = PytreeState(state.initializing, state.is_setup)
        return twin

    def check(self) -> None:
        if not all(state.trace_state.is_valid() for state in self._states().values()):
            raise errors.TraceContextError(
                f"fuse: the call changes a {type(self.node).__name__} that was made outside the "
                "transform around it. Pass it as an argument of nnx.jit, nnx.grad or the like"
            )

    def copy(self) -> dict[str, Any]:
        return {k: value for k, value in vars(self.node).items() if type(value) is not PytreeState}

    def __setitem__(self, key: str, value: Any) -> None:
        vars(self.node)[key] = value

    def __delitem__(self, key: str) -> None:
        del vars(self.node)[key]


@guarded.register(nnx.Variable)
class _ValueAndMetadata:
    """Reads and writes the raw value, since the call itself has run the variable's hooks."""

    def __init__(self, node: nnx.Variable[Any]) -> None:
        self.node = node

    def twin(self) -> nnx.Variable[Any]:
        return jax.tree.map(lambda value: value, self.node, is_leaf=lambda x: x is not self.node)

    def check(self) -> None:
        self.node.set_raw_value(self.node.get_raw_value())

    def copy(self) -> dict[Any, Any]:
        return {_VALUE: self.node.get_raw_value(), **self.node.get_metadata()}

    def __setitem__(self, key: Any, value: Any) -> None:
        if key is _VALUE:
            self.node.set_raw_value(value)
        else:
            self.node.set_metadata(key, value)

    def __delitem__(self, key: str) -> None:
        self.node.del_metadata(key)


FRAMEWORK = Nnx()
