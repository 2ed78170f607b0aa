"""The arguments that every layer with a mean and a variance takes, and their checks."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import Activation, Arrays, Axes, Spec
from jaxnorm._core.checks import Checker
from jaxnorm._core.explain import mark
from jaxnorm._core.options import IndexGroups, check_scalar
from jaxnorm._core.passes import Plan
from jaxnorm._core.routing import current_route


@dataclass(frozen=True)
class Options:
    """As the public functions document them, and not yet checked."""

    epsilon: ArrayLike
    mask: ArrayLike | None = None
    skip: ArrayLike | None = None
    activation: Activation | None = None
    axis_name: Hashable | None = None
    axis_index_groups: IndexGroups | None = None
    dtype: DTypeLike | None = None


def promoted(*dtypes: Any) -> Any:
    """The dtype that holds them all, even under strict promotion or where one is weak."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def prepare(
    check: Checker,
    options: Options,
    features: Axes,
    reduced: Axes,
    *,
    center: bool = True,
    evaluating: bool = False,
) -> tuple[Plan, Arrays]:
    """A call's plan, and its arrays: `x`, and perhaps `mask`, `skip` and a traced `epsilon`."""
    arrays = {}
    if options.mask is not None:
        arrays["mask"] = check.mask(options.mask)
    if options.skip is not None:
        arrays["skip"] = check.like_x("skip", options.skip)
    epsilon = check_scalar(check.layer, "epsilon", options.epsilon, low=0)
    if not isinstance(epsilon, float):
        arrays["epsilon"], epsilon = epsilon, 0.0
    dtype, activation = check.dtype(options.dtype), check.activation(options.activation)
    spec = Spec(reduced, features, epsilon, dtype, center, activation)
    sync = None if evaluating else check.sync(options.axis_name, options.axis_index_groups)

    route, reason = current_route(check.layer), "requested"
    if evaluating:
        route = replace(route, requested="xla")
        reason = "fixed statistics fuse into the neighbouring operations"
    elif "epsilon" in arrays or jnp.iscomplexobj(check.x):
        route = replace(route, requested="autodiff")
        reason = "the hand-derived gradient is for real input and a constant epsilon"
    elif sync and not sync.spans_devices():
        # JAX may trace a custom rule after vmap has returned, when its axis has no name.
        route = replace(route, requested="autodiff")
        reason = "the hand-derived gradient cannot use the axis name of a vmap"
    return Plan(route, spec, sync), {"x": mark(check.x, route, reason), **arrays}


def with_room_for_skip(plan: Plan, inputs: Arrays) -> tuple[Plan, Arrays]:
    """A backend takes `skip` in the dtype of `y`. If it is wider, `y` must be narrowed later."""
    if "skip" not in inputs:
        return plan, inputs
    dtype = promoted(plan.spec.dtype, inputs["skip"].dtype)
    plan = replace(plan, spec=replace(plan.spec, dtype=dtype))
    return plan, inputs | {"skip": inputs["skip"].astype(dtype)}
