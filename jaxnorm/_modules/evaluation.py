"""Calling a layer as in evaluation, even if the model's own code asks it to train."""

import inspect
from collections.abc import Callable
from typing import Any

# Those that `nnx.Module.eval` sets. The first stops dropout and stochastic depth.
FLAGS = ("deterministic", "use_running_average")


def evaluating(method: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments of a call of `method`, with True for each flag that would be False."""
    signature, args, kwargs = inspect.signature(method), list(args), dict(kwargs)
    for name in signature.parameters.keys() & FLAGS:
        positional = list(signature.bind_partial(*args).arguments)
        if name in positional:
            if args[positional.index(name)] is False:
                args[positional.index(name)] = True
        elif kwargs.get(name, signature.parameters[name].default) is False:
            kwargs[name] = True
    return args, kwargs
