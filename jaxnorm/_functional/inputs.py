"""From a layer's arguments to a `Plan`, and to inputs in the shapes that it describes."""

from collections.abc import Hashable
from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import Activation, Arrays, Axes, Spec, working_dtype
from jaxnorm._core.checks import Checker, IndexGroups, check_epsilon
from jaxnorm._core.plan import Plan
from jaxnorm._core.routing import current_route, mark


def plan_call(
    check: Checker,
    features: Axes,
    reduced: Axes,
    *,
    epsilon: ArrayLike,
    center: bool = True,
    evaluating: bool = False,
    ghosts: bool = False,
    mask: ArrayLike | None = None,
    skip: ArrayLike | None = None,
    activation: Activation | None = None,
    axis_name: Hashable | None = None,
    axis_index_groups: IndexGroups | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[Plan, Arrays]:
    """Checks the arguments that all layers with a mean and a variance take.

    Returns the plan, and the arrays: `x`, and perhaps `mask`, `skip` and a traced `epsilon`.
    """
    arrays = {}
    if mask is not None:
        arrays["mask"] = check.mask(mask)
    if skip is not None:
        arrays["skip"] = check.like_x("skip", skip)
    constant = check_epsilon(check.layer, epsilon, may_be_traced=True)
    if not isinstance(constant, float):
        arrays["epsilon"], constant = constant, 0.0
    spec = Spec(
        reduced, features, constant, check.dtype(dtype), center, check.activation(activation)
    )
    sync = None if evaluating else check.sync(axis_name, axis_index_groups)

    route, reason = current_route(check.layer), "requested"
    if evaluating:
        route = replace(route, requested="xla")
        reason = "fixed statistics fuse into the neighbouring operations"
    elif "epsilon" in arrays or jnp.iscomplexobj(check.x):
        route = replace(route, requested="autodiff")
        reason = "the hand-derived gradient is for real input and a constant epsilon"
    elif sync and sync.vmap_axes() and route.wants_kernels and sync.is_uniform and not ghosts:
        route = replace(route, mapped=True)
    elif sync and sync.vmap_axes():
        # JAX may trace a custom rule after vmap has returned, when its axis has no name.
        route = replace(route, requested="autodiff")
        reason = "the hand-derived gradient cannot use the axis name of a vmap here"
    return Plan(route, spec, sync), {"x": mark(check.x, route, reason), **arrays}


def spread(spec: Spec, x: Array, parameter: Array) -> Array:
    """An array of the features' shape or of the rank of `x`, in that rank and the working dtype."""
    parameter = parameter.astype(working_dtype(x.dtype, spec.dtype))
    return parameter if parameter.ndim == x.ndim else parameter.reshape(spec.params_shape(x.shape))


def split_axis(array: Array, axis: int, outer: int, inner: int) -> Array:
    """Splits `axis` in two. An axis of size 1, which broadcasts, becomes two of size 1."""
    sizes = (1, 1) if array.shape[axis] == 1 else (outer, inner)
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])
