"""A running normalizer for linen."""

from collections.abc import Hashable
from dataclasses import field
from typing import Any

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._core.checks import AxesLike, check_flag
from jaxnorm._functional.running_moments import RunningMoments
from jaxnorm._functional.update_moments import Nonfinite
from jaxnorm._modules.running import first_moments, running_norm
from jaxnorm._modules.store import as_array, as_inexact, feature_shape


class RunningNorm(nn.Module):
    """Standardizes by the moments of all inputs so far. It has no parameters.

    The fields of `jaxnorm.RunningMoments` are its variables in `batch_stats`. A training call
    first adds its input to them. `init` adds nothing.

    Attributes:
        use_running_average: Whether to evaluate, leaving the moments as they are.
        axis: The feature axis or axes. All others are pooled.
        epsilon: Added to the variance.
        clip: If given, results are limited to between `-clip` and `clip`.
        dtype: The dtype of the result. By default, float32 or that of a wider input.
        axis_name: The mapped axis or axes to pool over as well.
        center: Whether to subtract the mean. `False` only divides by the deviation.
        nonfinite: What a NaN or an infinity keeps out of the moments: only that `"value"`, its
            `"example"` or its `"batch"`. See `jaxnorm.update_moments`.

    Example:
        ```python
        import jax, jax.numpy as jnp
        from jaxnorm.linen import RunningNorm

        layer, x = RunningNorm(use_running_average=False), jnp.array([[1.0], [5.0]])
        y, state = layer.apply(layer.init(jax.random.key(0), x), x, mutable="batch_stats")
        assert state["batch_stats"]["count"] == 2
        ```
    """

    use_running_average: bool | None = None
    axis: AxesLike = -1
    epsilon: float = 1e-8
    clip: float | None = None
    dtype: Any = None
    axis_name: Hashable | None = None
    center: bool = field(default=True, kw_only=True)
    nonfinite: Nonfinite = field(default="value", kw_only=True)

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> Array:
        """Standardizes `x`.

        Args:
            x: The input.
            use_running_average: Whether to evaluate, if the attribute does not say.
            mask: Broadcasts against `x`, with size 1 on the features. Where it is false, values
                stay out of the moments.
        """
        given = nn.merge_param("use_running_average", self.use_running_average, use_running_average)
        evaluating = check_flag(type(self).__name__, "use_running_average", given)
        x = as_array(self, x)
        shape = feature_shape(self, x, self.axis)

        def create(name: str) -> Array:
            return getattr(first_moments(shape, as_inexact(x, float).dtype), name)

        variables = [self.variable("batch_stats", n, create, n) for n in RunningMoments._fields]
        moments = RunningMoments(*(variable.value for variable in variables))
        update = not evaluating and not self.is_initializing()
        y, moments = running_norm(self, moments, x, mask, update=update)
        if update:
            for variable, value in zip(variables, moments, strict=True):
                variable.value = value
        return y
