"""Finds the file that serves a model. Each is imported only once the program has its framework."""

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

# Each framework, with a name that it has in the versions that we serve.
_NAMES = {
    "keras": "StatelessScope",  # first, since its layers can be NNX modules too
    "flax.linen": "Module",
    "flax.nnx": "Pytree",
    "equinox": "Module",
    "haiku": "Transformed",
}

Function = Callable[..., Any]
Run = Callable[..., Any]  # `run(fn, *args, **kwargs)` calls `fn` with its norms fused


class Framework:
    """What differs between frameworks. Each one's file has an instance, named `FRAMEWORK`."""

    models: tuple[type, ...]

    def fuse(self, model: Any) -> Any:
        """The fused model, or the fused class for a class."""
        raise NotImplementedError

    def call(self, run: Run, method: Any, args: Any, kwargs: Any) -> Any:
        """Calls a model's bound method by way of `run`."""
        return run(method, *args, **kwargs)

    def name_of_model(self, fn: Function) -> str | None:
        """For a function that is no method, yet applies a model."""
        return None

    def as_function(self, model: Any, args: Any) -> Function:
        """What `audit(model, *args)` traces."""
        return model

    def named_arrays(self, model: Any) -> Any:
        """A tree of the model's own arrays, whose paths name them in an audit."""
        return model

    def parameters(self, model: Any) -> Any:
        """A tree of those that are trained, or `None` if a call of the model is given them."""
        return None

    def holding(self, model: Any, params: Any) -> AbstractContextManager[Any]:
        """Gives a model that has these `parameters`."""
        raise NotImplementedError

    def discarding_updates(self) -> AbstractContextManager[Any]:
        """Guards the state that `TracedCall` cannot see."""
        return nullcontext()


def loaded() -> list[Framework]:
    found = (module for module, name in _NAMES.items() if hasattr(sys.modules.get(module), name))
    files = (f"{__package__}.{module.removeprefix('flax.')}" for module in found)
    return [importlib.import_module(file).FRAMEWORK for file in files]


def framework_of(model: Any) -> Framework | None:
    """Of a model, or of a model's class."""
    cls = model if isinstance(model, type) else type(model)
    return next((framework for framework in loaded() if issubclass(cls, framework.models)), None)
