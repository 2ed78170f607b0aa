"""Keras. A model is fused in place, as `compile` changes it in place, and it keeps its class.

A copy would share the lists in which Keras tracks layers and metrics, and a subclass would be saved
under a name that nobody can load.
"""

import functools
import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import MethodType
from typing import Any

import keras  # type: ignore[import-untyped]

from jaxnorm._models import classes, pickling
from jaxnorm._models.frameworks import Framework, Function, Run
from jaxnorm._models.function import Fused


class _Scope(keras.StatelessScope):
    """Holds back the updates and the losses of a call. It reads through to the scope around it."""

    def __init__(self) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.updates: list[tuple[Any, Any]] = []

    def __enter__(self) -> "_Scope":
        super().__enter__()
        if self.original_scope is not None:
            self.state_mapping.update(self.original_scope.state_mapping)
        return self

    def add_update(self, update: tuple[Any, Any]) -> None:
        super().add_update(update)
        self.updates.append(update)


class _Stored:
    """A model as Keras pickles it. It loads as the unfused model."""

    def __init__(self, model: Any) -> None:
        self.load, self.arguments = model.__reduce__()

    def __reduce__(self) -> Any:
        return self.load, self.arguments


class Keras(Framework):
    models = (keras.Layer, _Stored)

    def fuse(self, model: Any) -> Any:
        if isinstance(model, _Stored):  # `copy.copy` hands it over as it is
            model = model.load(*model.arguments)
        if isinstance(model, type):
            raise TypeError(f"fuse: for Keras, fuse an instance: jaxnorm.fuse({model.__name__}()).")
        if keras.backend.backend() != "jax":
            raise ValueError(
                f"fuse: Keras runs on {keras.backend.backend()}. Set KERAS_BACKEND=jax before you "
                "import it."
            )
        # A `train_step` of the user's may call the inner models alone, as a GAN's does.
        for layer in model._flatten_layers():
            if layer is model or isinstance(layer, keras.Model):
                _fuse_methods(layer, is_minor=layer is not model)
        vars(model)["__reduce_ex__"] = MethodType(_reduce, model)
        return model

    def call(self, run: Run, method: Any, args: Any, kwargs: Any) -> Any:
        model = method.__self__
        if not model.built:
            return method(*args, **kwargs)
        # The arguments stay the same objects, since Keras finds an array's mask by its identity.
        call = functools.partial(method, *args, **kwargs)
        result, masks, updates, losses = run(functools.partial(_with_effects, model, call))
        with keras.StatelessScope():
            pass  # on leaving it, Keras initializes any variables that the call made
        for leaf, mask in zip(keras.tree.flatten(result), masks, strict=True):
            if mask is not None:
                _masking().set_keras_mask(leaf, mask)
        for variable, value in updates:
            variable.assign(value)
        for layer, loss in losses:
            layer.add_loss(loss)
        return result

    def as_function(self, model: Any, args: Any) -> Function:
        if not model.built:
            raise ValueError(f"{model.name} is not built yet. Call it once, or call its build.")
        return model

    def named_arrays(self, model: Any) -> Any:
        return {variable.path: variable.value for variable in model.variables}

    def parameters(self, model: Any) -> Any:
        self.as_function(model, ())  # raises unless it is built
        return [variable.value for variable in model.trainable_variables]

    @contextmanager
    def holding(self, model: Any, params: Any) -> Iterator[Any]:
        with keras.StatelessScope(list(zip(model.trainable_variables, params, strict=True))):
            yield model

    def discarding_updates(self) -> AbstractContextManager[Any]:
        return _Scope()


def _masking() -> Any:
    """It is private, so it is imported late: should it move, only Keras's models fail."""
    return importlib.import_module("keras.src.backend.common.masking")


def _fuse_methods(model: Any, is_minor: bool) -> None:
    for name in {"call", *classes.public_methods(type(model), keras.Model)}:
        method = getattr(model, name)
        if callable(method) and not isinstance(method, Fused):
            vars(model)[name] = Fused(_bound(method, model), is_minor or name != "call")
    for step in ("train", "test", "predict"):
        if getattr(model, f"{step}_function", None) is not None:  # compiled with the old methods
            setattr(model, f"{step}_function", None)
            # `jit` may still have its trace of the step, unless that is another object.
            vars(model)[f"{step}_step"] = functools.partial(getattr(model, f"{step}_step"))


def _bound(method: Function, model: Any) -> MethodType:
    """`Fused` knows a model by its method. The user may have put a mere function in its place."""
    if isinstance(method, MethodType) and method.__self__ is model:
        return method
    return MethodType(lambda _, *args, **kwargs: method(*args, **kwargs), model)


def _with_effects(model: Any, call: Function) -> tuple[Any, ...]:
    """The result of `call()`, its masks, its updates, and each added loss with its layer."""
    with _Scope() as scope:
        result = call()
    owners = {}
    for layer in model._flatten_layers():
        for key in layer._loss_ids & set(map(id, scope.losses)):
            layer._loss_ids.remove(key)  # a later array might get the tracer's id
            owners[key] = layer
    losses = [(owners.get(id(loss), model), loss) for loss in scope.losses]
    masks = [_masking().get_keras_mask(leaf) for leaf in keras.tree.flatten(result)]
    return result, masks, scope.updates, losses


def _reduce(model: Any, protocol: int) -> Any:
    return pickling.by_fusing(_Stored(model))


FRAMEWORK = Keras()
