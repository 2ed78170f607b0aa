"""The state of a running normalizer, and applying it to data."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Shape, working_dtype
from jaxnorm._backends.xla.values import nan_where
from jaxnorm._core.checks import (
    Checker,
    check_array,
    check_epsilon,
    check_flag,
    check_scalar,
    is_concrete,
    without_wrapping,
)
from jaxnorm._core.refusal import refuse_if

_NOT_A_SHAPE = "Give init_moments a floating-point example, such as jnp.zeros(3), not a shape."


class RunningMoments(NamedTuple):
    """The mean and variance of all values seen so far. Every array in it is floating point.

    Attributes:
        mean: A tree like the data, without batch axes, and with `None` for what is left out.
        var: The biased variance, in the same form.
        count: The number of examples, a scalar. In float32 it is rounded beyond `2**24`.
        mean_remainder: What rounding has left out of `mean`, so that small steps still add up.
        var_remainder: The same for `var`.
        count_remainder: The same for `count`. `int(count) + int(count_remainder)` is exact up to
            `2**48`.
    """

    mean: Any
    var: Any
    count: Array  # type: ignore[assignment]  # hides tuple.count
    mean_remainder: Any
    var_remainder: Any
    count_remainder: Array


RunningMoments.__module__ = "jaxnorm"  # pickles name this path, so this file is free to move
jax.export.register_namedtuple_serialization(
    RunningMoments, serialized_name="jaxnorm.RunningMoments"
)


@cache
def _with_integers(paths: tuple[str, ...]) -> type[RunningMoments]:
    """The class of moments whose example had integers at these `paths`.

    The fields have `None` there, as they have for a part that was left out on purpose. Only the
    class can tell the two apart without changing the form of a checkpoint.
    """
    if not paths:
        return RunningMoments
    namespace = {"__slots__": (), "__module__": "jaxnorm", "integers": paths}
    namespace["__reduce__"] = lambda self: (_unpickled, (paths, *self))  # type: ignore[assignment]
    cls = type("RunningMoments", (RunningMoments,), namespace)
    name = f"jaxnorm.RunningMoments{paths}"
    return jax.export.register_namedtuple_serialization(cls, serialized_name=name)


def _unpickled(paths: tuple[str, ...], *fields: Any) -> RunningMoments:
    return _with_integers(paths)(*fields)


def init_moments(example: Any) -> RunningMoments:
    """Moments of no values: mean 0, variance 1 and count 0.

    Args:
        example: An array or a pytree of arrays, without batch axes. Only shapes and dtypes are
            read, so `jax.ShapeDtypeStruct`s will do. Any part of the data that has `None` here
            gets no moments. Nor do integer and boolean leaves, whose data must then be such too.
            The others' moments are float32, or float64 for float64.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        moments = jaxnorm.init_moments({"position": jnp.zeros(3), "level": jnp.int32(0)})
        assert moments.mean["position"].shape == (3,) and moments.mean["level"] is None
        ```
    """
    integers: dict[str, None] = {}

    def filled(value: float) -> Any:
        def fill(path: Any, leaf: Any) -> Array | None:
            if not isinstance(leaf, jax.ShapeDtypeStruct):
                leaf = check_array("init_moments", _name("example", path), leaf)
            if jnp.issubdtype(leaf.dtype, jnp.complexfloating):
                name = _name("example", path)
                raise TypeError(f"init_moments: {name} has dtype {leaf.dtype}, but must be real.")
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                integers[_name("", path)] = None
                return None
            dtype = jax.dtypes.canonicalize_dtype(working_dtype(leaf.dtype))
            return jnp.full_like(leaf, value, dtype)

        return jax.tree.map_with_path(fill, example)

    mean = filled(0)
    dtype = working_dtype(*(leaf.dtype for leaf in jax.tree.leaves(mean)))
    # No two fields share an array, so that jit can be given them to overwrite.
    count, count_remainder = jnp.zeros((), dtype), jnp.zeros((), dtype)
    return _with_integers(tuple(integers))(
        mean, filled(1), count, filled(0), filled(0), count_remainder
    )


def make_moments(mean: Any, var: Any, count: ArrayLike) -> RunningMoments:
    """Moments from statistics that were gathered elsewhere, such as by Stable-Baselines3 or brax.

    What float32 cannot hold of a float64 value or a large count goes into the remainders.

    Args:
        mean: An array or a pytree of arrays. `None` leaves a part of the data out.
        var: The biased variance, in the same form.
        count: The number of examples that they were taken from. It need not be whole.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        moments = jaxnorm.make_moments(jnp.array([1.0]), jnp.array([4.0]), count=1000)
        assert jnp.allclose(jaxnorm.standardize(jnp.array([5.0]), moments), 2)
        ```
    """
    layer = "make_moments"

    def in_two(name: str, tree: Any, low: float, dtype: Any = None) -> list[Any]:
        named, structure = jax.tree.flatten_with_path(tree)
        pairs = [_value_and_remainder(_name(name, path), leaf, low, dtype) for path, leaf in named]
        return [jax.tree.unflatten(structure, [pair[i] for pair in pairs]) for i in (0, 1)]

    (mean, mean_remainder), (var, var_remainder) = (
        in_two("mean", mean, -np.inf),
        in_two("var", var, 0),
    )
    dtype = working_dtype(*(leaf.dtype for leaf in jax.tree.leaves(mean)))
    count, count_remainder = _value_and_remainder("count", count, 0, dtype)
    moments = RunningMoments(mean, var, count, mean_remainder, var_remainder, count_remainder)
    return check_moments(layer, moments)


def _value_and_remainder(name: str, leaf: Any, low: float, dtype: Any) -> tuple[Array, Array]:
    exact: Any = np.asarray(leaf) if is_concrete(leaf) else leaf
    if not any(jnp.issubdtype(exact.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(
            f"make_moments: {name} has dtype {exact.dtype}, but must hold real numbers."
        )
    if dtype is None:
        dtype = jax.dtypes.canonicalize_dtype(np.float64 if exact.itemsize == 8 else np.float32)
    expected = "finite" if low else "finite and not negative"
    if not is_concrete(leaf):
        value = exact.astype(dtype)
        is_wrong = ~jnp.all((value >= low) & jnp.isfinite(value))
        is_wrong = refuse_if(is_wrong, f"make_moments: {name} must be {expected}, but is not.")
        return nan_where(is_wrong, value), jnp.zeros(exact.shape, dtype)
    exact = exact.astype(np.float64)
    if not np.all((exact >= low) & (np.abs(exact) <= np.finfo(dtype).max)):
        raise ValueError(f"make_moments: {name} is {exact}, but must be {expected}.")
    value = exact.astype(dtype)
    return jnp.array(value), jnp.array((exact - value).astype(dtype))


def _name(argument: str, path: Any) -> str:
    return argument + jax.tree_util.keystr(path)


class Leaf(NamedTuple):
    """A leaf of the data that has moments."""

    check: Checker  # holds it, as floats
    batch_shape: Shape


def check_moments(layer: str, moments: Any) -> RunningMoments:
    """`moments`, holding JAX arrays."""
    if not isinstance(moments, RunningMoments):
        raise TypeError(
            f"{layer}: moments is a {type(moments).__name__}, but must be a RunningMoments. "
            "Make one with init_moments(example)."
        )
    moments = jax.tree.map_with_path(
        lambda path, leaf: Checker(layer, leaf, _name("moments", path)).x, moments
    )
    shapes = jax.tree.map(jnp.shape, moments)
    for name in moments._fields:
        expected = () if name.startswith("count") else shapes.mean
        if getattr(shapes, name) != expected:
            raise ValueError(
                f"{layer}: moments.{name} has shape {getattr(shapes, name)}, but must have shape "
                f"{expected}. For a stack of moments, use vmap."
            )
    return moments


def _is_none(node: Any) -> bool:
    return node is None


def _refuse_floats(layer: str, name: str, value: Any) -> None:
    if isinstance(value, Array | np.ndarray | np.generic | float):
        dtype = jnp.result_type(value)
        if jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"{layer}: {name} has dtype {dtype}, but has no moments because its example was "
                f"an integer. {_NOT_A_SHAPE} To leave a part of the data out, write None there."
            )


def match(layer: str, argument: str, data: Any, moments: RunningMoments) -> list[Leaf]:
    """The leaves of `data` that have moments, in the order of the leaves of `moments.mean`."""
    structure: Any
    means, structure = jax.tree.flatten_with_path(moments.mean, _is_none)
    try:
        parts = list(zip(means, structure.flatten_up_to(data), strict=True))
    except ValueError:
        parts = None
    if parts is None or not jax.tree_util.all_leaves(v for (_, m), v in parts if m is not None):
        raise ValueError(
            f"{layer}: {argument} has the structure {jax.tree.structure(data)}, but must have that "
            f"of the example that init_moments was given: {jax.tree.structure(moments.mean)}."
            + ("" if jax.tree.leaves(moments.mean) else f" {_NOT_A_SHAPE}")
        )
    leaves = []
    for (path, mean), value in parts:
        if mean is None:
            if not path or _name("", path) in getattr(moments, "integers", ()):
                _refuse_floats(layer, _name(argument, path), value)
            continue
        name = _name(argument, path)
        x = check_array(layer, name, without_wrapping(value))
        is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
        check = Checker(layer, x if is_inexact else x.astype(mean.dtype), name)
        batch_rank = x.ndim - mean.ndim
        if batch_rank < 0 or x.shape[batch_rank:] != mean.shape:
            raise check.error(
                f"{name} has shape {x.shape}, but must end in {mean.shape}, the shape of its "
                "moments. Batch axes come first, and init_moments takes an example without them."
            )
        leaves.append(Leaf(check, x.shape[:batch_rank]))
    return leaves


Formula = Callable[[Array, Array, Array], Array]  # of a leaf, its mean and its deviation


def _map(layer: str, name: str, data: Any, moments: Any, epsilon: float, formula: Formula) -> Any:
    moments = check_moments(layer, moments)
    epsilon = check_epsilon(layer, epsilon, may_be_traced=True)
    results = []
    fields = map(jax.tree.leaves, (moments.mean, moments.mean_remainder, moments.var))
    for leaf, *arrays in zip(match(layer, name, data, moments), *fields, strict=True):
        x = leaf.check.x
        wide = working_dtype(x.dtype, arrays[0].dtype)
        batch_axes = range(len(leaf.batch_shape))
        mean, remainder, var = (jnp.expand_dims(a, batch_axes).astype(wide) for a in arrays)
        if wide != arrays[0].dtype:  # x can show what the state's own dtype rounds away
            mean += remainder
        with jax.named_scope(layer):
            deviation = jnp.sqrt(var + jnp.asarray(epsilon, wide))
            y = formula(x.astype(wide), mean, deviation)
        results.append(y.astype(x.dtype))

    def pick(mean: Array | None, part: Any) -> Any:
        return part if mean is None else results.pop(0)

    return jax.tree.map(pick, moments.mean, data, is_leaf=_is_none)


def standardize(
    x: Any,
    moments: RunningMoments,
    *,
    epsilon: float = 1e-8,
    clip: float | None = None,
    center: bool = True,
) -> Any:
    """`(x - mean) / sqrt(var + epsilon)` for each leaf that has moments, in that leaf's dtype.

    Args:
        x: Like the example of `init_moments`, with any leading axes. Parts whose example was an
            integer or `None` pass through. Other integers take the dtype of their moments.
        moments: The running moments.
        epsilon: Keeps the divisor from zero.
        clip: If given, results are limited to between `-clip` and `clip`.
        center: Whether to subtract the mean. `False` only divides by the deviation, which keeps
            the sign of a reward.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        moments = jaxnorm.update_moments(jaxnorm.init_moments(0.0), jnp.array([1.0, 5.0]))
        y = jaxnorm.standardize(jnp.array([5.0, 99.0]), moments, clip=10)
        assert jnp.allclose(y, jnp.array([1.0, 10.0]))
        ```
    """
    center = check_flag("standardize", "center", center)
    if clip is not None:
        clip = check_scalar("standardize", "clip", clip, low=0)

    def formula(x: Array, mean: Array, deviation: Array) -> Array:
        y = (x - mean if center else x) / deviation
        if clip is None:
            return y
        limit = jnp.asarray(clip, y.dtype)
        return jnp.clip(y, -limit, limit)

    return _map("standardize", "x", x, moments, epsilon, formula)


def unstandardize(
    y: Any, moments: RunningMoments, *, epsilon: float = 1e-8, center: bool = True
) -> Any:
    """`y * sqrt(var + epsilon) + mean`, which undoes `standardize` where that did not clip.

    Args:
        y: Like the example of `init_moments`, with any leading axes.
        moments: The running moments.
        epsilon: The one that `standardize` was given.
        center: Likewise. `False` adds no mean.
    """
    center = check_flag("unstandardize", "center", center)

    def formula(y: Array, mean: Array, deviation: Array) -> Array:
        return y * deviation + mean if center else y * deviation

    return _map("unstandardize", "y", y, moments, epsilon, formula)
