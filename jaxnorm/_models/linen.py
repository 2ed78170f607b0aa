"""Linen. A bound module keeps its state in dicts, whose updates `TracedCall` carries out."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from flax import linen as nn

from jaxnorm._models import classes, pickling
from jaxnorm._models.frameworks import Framework, Function, Run
from jaxnorm._models.function import Fused


class Linen(Framework):
    models = (nn.Module,)

    def fuse(self, model: Any) -> Any:
        if isinstance(model, type):
            return _fused_class(model)
        twin = classes.as_instance_of(_fused_class(model.__class__), model)
        if "apply" in vars(twin):  # as after `model.apply = jax.jit(model.apply)`
            vars(twin)["apply"] = Fused(twin.apply)
        if model.scope is None:
            return twin
        # A bound module already has its name and its scope. The result takes over both.
        return twin.clone(parent=model.scope.rewound())

    def call(self, run: Run, method: Any, args: Any, kwargs: Any) -> Any:
        model = method.__self__
        if model.scope is not None and model.is_initializing():  # it runs once, and often eagerly
            return method(*args, **kwargs)
        return run(method, *args, **kwargs)

    def as_function(self, model: Any, args: Any) -> Function:
        given = []
        if model.scope is not None:
            model, *given = model.unbind()
        elif not args or not isinstance(args[0], Mapping):
            raise TypeError(
                f"{type(model).__name__} is a linen module, so it takes the arguments of its "
                "apply. Pass its variables first. Those from jax.eval_shape of its init will do."
            )
        return functools.partial(model.apply, *given, rngs=jax.random.key(0), mutable=True)

    def parameters(self, model: Any) -> Any:
        if model.scope is not None:
            raise TypeError(
                f"param_labels: this {type(model).__name__} is bound to its variables. "
                "Write param_labels(*model.unbind(), x)."
            )
        return None


@functools.lru_cache(maxsize=1024)  # bounded, since a lifted transform makes a class in each call
def _fused_class(cls: Any) -> type:
    if classes.is_fused(cls):
        return cls
    # `apply` covers what passes through no method of the subclass, as `method=Model.encode` does.
    methods: dict[str, Any] = classes.fused_methods(cls, nn.Module) | {"apply": Fused(cls.apply)}
    methods["__eq__"] = lambda self, other: type(self) is type(other) and cls.__eq__(self, other)
    # Linen has wrapped the methods once already, and would write its own `__init__` and `__hash__`.
    namespace = {name: nn.nowrap(method) for name, method in methods.items()}
    namespace |= {"__init__": cls.__init__, "__hash__": cls.__hash__}
    return pickling.fused_classes.add(classes.subclass(cls, namespace))


FRAMEWORK = Linen()
