"""From a layer's arguments to a `Plan`, and to inputs in the shapes that it describes."""

from collections.abc import Hashable
from dataclasses import replace

from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import Activation, Arrays, Axes, EpsilonRule, Spec, working_dtype
from jaxnorm._core.checks import Checker, IndexGroups, check_epsilon
from jaxnorm._core.normalize import Derivative, choose_derivative
from jaxnorm._core.plan import Plan
from jaxnorm._core.routing import current_route, mark


def plan_call(
    check: Checker,
    features: Axes,
    reduced: Axes,
    *,
    epsilon: ArrayLike,
    epsilon_rule: EpsilonRule = "inside",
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
    dtype, activation = check.dtype(dtype), check.activation(activation)
    spec = Spec(reduced, features, constant, dtype, center, activation, epsilon_rule=epsilon_rule)
    sync = None if evaluating else check.sync(axis_name, axis_index_groups)
    if sync and ghosts:  # the number of pieces is not known yet, only that there are some
        sync = replace(sync, pieces=1)
    plan, arrays = Plan(current_route(check.layer), spec, sync), {"x": check.x, **arrays}
    derivative, reason = choose_derivative(plan, arrays)
    route = replace(plan.route, mapped=derivative is Derivative.AFTER_VMAP)
    if evaluating:
        route = replace(route, requested="xla")
        reason = "fixed statistics fuse into the neighbouring operations"
    elif derivative is Derivative.FORMULAS:
        route = replace(route, requested="autodiff")
    return replace(plan, route=route), arrays | {"x": mark(check.x, route, reason)}


def spread(spec: Spec, x: Array, parameter: Array) -> Array:
    """An array of the features' shape or of the rank of `x`, in that rank and the working dtype."""
    parameter = parameter.astype(working_dtype(x.dtype, spec.dtype))
    return parameter if parameter.ndim == x.ndim else parameter.reshape(spec.params_shape(x.shape))


def split_axis(array: Array, axis: int, outer: int, inner: int) -> Array:
    """Splits `axis` in two. An axis of size 1, which broadcasts, becomes two of size 1."""
    sizes = (1, 1) if array.shape[axis] == 1 else (outer, inner)
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])
