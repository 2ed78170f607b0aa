"""The public functions that take a function or a model."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import jax

from jaxnorm._audit.examining import examine
from jaxnorm._audit.labels import label_tree
from jaxnorm._audit.roles import OTHER
from jaxnorm._core import explain as explaining
from jaxnorm._core.routing import BackendChoice
from jaxnorm._fuse.arguments import TracedCall
from jaxnorm._fuse.objects import holds_arrays
from jaxnorm._fuse.report import Audit
from jaxnorm._models import frameworks
from jaxnorm._models.function import Fused, FusedTree

T = TypeVar("T")


def fuse(fn: T) -> T:
    """Returns a model or a function with each norm in it running on jaxnorm, whoever wrote it.

    It traces each call, proves by algebra which steps add up to a layer, RMS, batch, group,
    instance or L2 norm, and puts one call in their place. That call also applies the scale and the
    bias, an add before or after, and a ReLU or SiLU. The results and the derivatives are the same
    up to rounding. Code that cannot be proved a norm stays as it is, and `audit` tells why.

    Put it inside `grad`, and put `jit` around both. If a call has no norm to fuse, it warns.

    Args:
        fn: A module of linen, NNX or Equinox, or its class, or a method under `@fuse`. A Keras
            model, which is changed in place. The result of Haiku's `transform`. Or a function, such
            as a loss, whose arguments may be arrays, modules or anything else.

    Returns:
        The same kind of thing. A model keeps its variables and its checkpoints, is an instance of
        its class, and has all its public methods fused.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm
        from flax import nnx

        model = jaxnorm.fuse(nnx.BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0)))
        step = nnx.jit(nnx.grad(lambda model, x: jnp.sin(model(x)).sum()))
        grads = step(model, jnp.array([[1.0], [3.0]]))
        assert jnp.allclose(model.mean[...], 0.2)
        ```
    """
    if framework := frameworks.framework_of(fn):
        return framework.fuse(fn)
    return _fuse_function(fn)


fuse.__module__ = "jaxnorm"  # for pickles


def _fuse_function(fn: Any) -> Any:
    if isinstance(fn, Fused):
        return fn
    if type(fn) is functools.partial and isinstance(fn.func, type):
        return functools.partial(fuse(fn.func), *fn.args, **fn.keywords)
    if callable(fn) and jax.tree_util.is_tree_node(type(fn)):
        return FusedTree(fn) if holds_arrays(fn) else Fused(fn)
    is_function = inspect.isroutine(fn) or isinstance(fn, functools.partial)
    if not is_function and not hasattr(fn, "__wrapped__"):
        _check_holds_no_model(fn)
    _check_callable("fuse", fn)
    return Fused(fn)


def _check_holds_no_model(holder: Any) -> None:
    """As a mere function it would lose its attributes, and with them the way to train it."""
    kind = type(holder).__name__
    for name, value in getattr(holder, "__dict__", {}).items():
        if frameworks.framework_of(value):
            raise TypeError(
                f"fuse: a {kind} only holds a model. "
                f"Write: model.{name} = jaxnorm.fuse(model.{name})"
            )
    if callable(holder) and holds_arrays(holder):
        raise TypeError(
            f"fuse: a {kind} holds arrays, but is no pytree and no model of Flax, Equinox, Keras "
            "or Haiku. Keep it as it is, and fuse the loss that calls it, or its __call__ method."
        )


def _check_callable(name: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"{name}: fn is {fn!r:.80}, but must be a function or a model.")


@contextmanager
def _as_function(name: str, fn: Any, args: Any) -> Iterator[Callable[..., Any]]:
    """A function for a function or a model, to be traced within this context."""
    if framework := frameworks.framework_of(type(fn)):
        fn = framework.as_function(fn, args)
    _check_callable(name, fn)
    with ExitStack() as stack:
        for framework in frameworks.loaded():
            stack.enter_context(framework.discarding_updates())
        yield fn


def pure_call(name: str, fn: Any, args: Any, kwargs: Any) -> TracedCall:
    """A call of a function or a model, as a pure `jaxpr` of `arrays`. No state changes.

    The `arrays` are the very leaves of the arguments, and a model's own are the jaxpr's `consts`.
    A fused model is traced as it was written. `name` is the public function's, for errors.
    """
    with _as_function(name, fn, args) as function:
        return TracedCall(function, args, kwargs)


def audit(fn: Any, /, *args: Any, **kwargs: Any) -> Audit:
    """Lists the norms in a call, the mistakes in them, and what `fuse` would do with each.

    It only traces and changes no state, so `jax.ShapeDtypeStruct`s will do for the arrays.

    Args:
        fn: A function, a model, or a model's method. A linen or Haiku model takes the arguments of
            its `apply`.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Example:
        ```python
        import jax, jaxnorm

        report = jaxnorm.audit(jax.nn.standardize, jax.ShapeDtypeStruct((8, 64), "float32"))
        assert str(report).endswith("1 of 1 fused")
        ```
    """
    return examine(pure_call("audit", fn, args, kwargs), _named_trees(fn, args, kwargs))


def verify(fn: Any, /, *args: Any, **kwargs: Any) -> Audit:
    """Like `audit`, but it also runs the call, and measures each norm on the input that it gets.

    A row's `error` is that of the code as written, and its `fused_error` that under `fuse`. Both
    are against the same code in float64. An error far beyond rounding is a finding of the kind
    `"inaccurate"`. No state changes.

    Args:
        fn: A function, a model, or a model's method, as for `audit`.
        *args: Its positional arguments, with real data.
        **kwargs: Its keyword arguments.

    Example:
        ```python
        import jax, jax.numpy as jnp, jaxnorm

        (row,) = jaxnorm.verify(jax.nn.standardize, jnp.arange(4.0) + 10_000).rows
        assert row.error > 0.1 and row.fused_error < 1e-5
        ```
    """
    call = pure_call("verify", fn, args, kwargs)
    return examine(call, _named_trees(fn, args, kwargs), measures=True)


def _owner(fn: Any) -> Any:
    """The object of a method, or else `fn` itself."""
    return getattr(fn, "__self__", fn)


def _named_trees(fn: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    model = _owner(fn)
    if framework := frameworks.framework_of(type(model)):
        model = framework.named_arrays(model)
    return {"args": args, "kwargs": kwargs, "model": model}


def param_labels(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Labels each parameter `"norm_scale"`, `"norm_bias"` or `"other"`, for `optax.partition`.

    What a parameter does in the call decides, not its name or its layer's class. It only traces.

    Args:
        fn: A function, a model, or a model's method, as for `audit`.
        *args: Its positional arguments. The first is the tree of parameters, unless `fn` is a model
            of NNX, Equinox or Keras, which holds its own.
        **kwargs: Its keyword arguments.

    Returns:
        A tree of strings like the parameters. For those three, that is
        `nnx.state(model, nnx.Param)`, `eqx.filter(model, eqx.is_inexact_array)` or
        `model.trainable_variables`.

    Raises:
        ValueError: If an array has two roles, or a vector goes into code that cannot be read.

    Example:
        ```python
        import jax, jax.numpy as jnp, jaxnorm


        def apply(params, x):
            return jax.nn.standardize(x * params["a"]) * params["b"]


        labels = jaxnorm.param_labels(apply, {"a": jnp.ones(4), "b": jnp.ones(4)}, jnp.ones((2, 4)))
        assert labels == {"a": "other", "b": "norm_scale"}
        ```
    """
    return labels_of(fn, args, kwargs, unused=OTHER)


def labels_of(fn: Any, args: Any, kwargs: Any, unused: str) -> Any:
    """`unused` is the label of a parameter that the call never reads."""
    model = _owner(fn)
    framework = frameworks.framework_of(type(model))
    if framework and (params := framework.parameters(model)) is not None:

        def call(params: Any, /, *args: Any, **kwargs: Any) -> Any:
            with framework.holding(model, params) as twin:
                return (twin if model is fn else getattr(twin, fn.__name__))(*args, **kwargs)

        function = call
    elif args:
        function, params, args = fn, args[0], args[1:]
    else:
        raise TypeError("param_labels: pass the parameters too, as in param_labels(fn, params, x).")

    def trace(params: Any) -> TracedCall:
        return pure_call("param_labels", function, (params, *args), kwargs)

    return label_tree(trace, params, unused)


def explain(function: Any, /, *args: Any, **kwargs: Any) -> list[BackendChoice]:
    """Tells which backend each layer in `function(*args, **kwargs)` gets, and why.

    The call is traced and lowered as `jax.jit` would, but not run. Arrays and
    `jax.ShapeDtypeStruct`s among the arguments are traced, and everything else is static.

    Args:
        function: One of the layers, or anything that calls them, such as a training step or a fused
            model. A model takes the same arguments as in `audit`, and its state stays as it is.
        *args: Its positional arguments.
        **kwargs: Its keyword arguments.

    Returns:
        One choice for each call, in order. The body of a loop counts once.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        x = jnp.ones((512, 768))
        (choice,) = jaxnorm.explain(jaxnorm.layer_norm, x, mask=x > 0)
        assert choice.backend == "xla"
        ```
    """
    with _as_function("explain", function, args) as called:
        return explaining.explain(called, *args, **kwargs)
