"""Weight normalization and weight standardization."""

from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import EpsilonRule
from jaxnorm._core.checks import Checker
from jaxnorm._core.options import AxesLike, check_flag
from jaxnorm._functional.lengths import divide
from jaxnorm._functional.stateless import Layout


def kernel_layout(check: Checker, axis: AxesLike, *, center: bool = False) -> Layout:
    """`axis` names the output features, and every other axis is reduced."""
    features = check.axes("axis", axis)
    return Layout(features, tuple(a for a in range(check.x.ndim) if a not in features), center)


def weight_norm(
    kernel: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: AxesLike = -1,
    epsilon: float = 1e-12,
) -> Array:
    """Gives each output feature's weights the length `scale` (Salimans and Kingma, 2016).

    The result is `scale * kernel / sqrt(sum(kernel**2) + epsilon)`, in the kernel's dtype.

    Args:
        kernel: The weights.
        scale: Of the output features' shape. `None` is 1.
        axis: The axis or axes of the output features. The others are summed over.
        epsilon: Keeps the divisor from zero.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        kernel = jaxnorm.weight_norm(jnp.ones((4, 2)), jnp.array([1.0, 3.0]))
        assert jnp.allclose(jnp.linalg.norm(kernel, axis=0), jnp.array([1.0, 3.0]))
        ```
    """
    check = Checker("weight_norm", kernel, "kernel")
    layout = kernel_layout(check, axis)
    return divide(check, layout, scale, by_length=True, epsilon=epsilon, epsilon_rule="inside")


def standardize_weights(
    kernel: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: AxesLike = -1,
    epsilon: float = 1e-5,
    epsilon_rule: EpsilonRule = "inside",
    fan_in: bool = False,
) -> Array:
    """Centres each output feature's weights and divides by their deviation (Qiao et al., 2019).

    Args:
        kernel: The weights. The result has their dtype.
        scale: Multiplies the result. It has the output features' shape.
        axis: The axis or axes of the output features. The others are averaged over.
        epsilon: Keeps the divisor from zero.
        epsilon_rule: How it does so; see `l2_normalize`.
        fan_in: Whether to divide by the length of the centred weights, which is the deviation
            times the root of the fan-in. A layer then keeps the variance of its input.

    Example:
        ```python
        import jax.numpy as jnp, jaxnorm

        kernel = jaxnorm.standardize_weights(jnp.array([[1.0], [5.0]]))
        assert jnp.allclose(kernel, jnp.array([[-1.0], [1.0]]))
        ```
    """
    check = Checker("standardize_weights", kernel, "kernel")
    layout = kernel_layout(check, axis, center=True)
    if not layout.reduced:
        raise check.error(
            f"axis={axis} names every axis of a kernel of shape {check.x.shape}, so the result "
            "would be zero. Name only the output features."
        )
    fan_in = check_flag(check.layer, "fan_in", fan_in)
    return divide(
        check, layout, scale, by_length=fan_in, epsilon=epsilon, epsilon_rule=epsilon_rule
    )
