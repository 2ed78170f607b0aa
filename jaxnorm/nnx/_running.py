"""A running normalizer for NNX."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._core.checks import AxesLike, check_flag, check_integers
from jaxnorm._functional.running_moments import RunningMoments
from jaxnorm._functional.update_moments import Nonfinite
from jaxnorm._modules.options import as_tuples
from jaxnorm._modules.running import first_moments, running_norm
from jaxnorm._modules.store import as_array
from jaxnorm._pickles import LaterRunningOptions


class RunningNorm(nnx.Module, LaterRunningOptions):
    """Standardizes by the moments of all inputs so far. It has no parameters.

    Each field of `jaxnorm.RunningMoments` is a `BatchStat` of the same name. A training call
    first adds its input to them.

    Args:
        num_features: The size of the feature axis, or the shape of several.
        use_running_average: Whether to evaluate, leaving the moments as they are. `eval()` and
            `train()` set it.
        axis: The feature axis or axes. All others are pooled.
        epsilon: Added to the variance.
        clip: If given, results are limited to between `-clip` and `clip`.
        dtype: The dtype of the result. By default, float32 or that of a wider input.
        axis_name: The mapped axis or axes to pool over as well.
        center: Whether to subtract the mean. `False` only divides by the deviation.
        nonfinite: What a NaN or an infinity keeps out of the moments: only that `"value"`, its
            `"example"` or its `"batch"`. See `jaxnorm.update_moments`.
        rngs: Unused. It is accepted because the other layers take it.

    Example:
        ```python
        import jax.numpy as jnp
        from jaxnorm.nnx import RunningNorm

        layer = RunningNorm(1)
        y = layer(jnp.array([[1.0], [5.0]]))
        assert layer.moments.count == 2
        ```
    """

    frozen = False  # `freeze` sets it

    def __init__(
        self,
        num_features: int | Sequence[int],
        *,
        use_running_average: bool = False,
        axis: AxesLike = -1,
        epsilon: float = 1e-8,
        clip: float | None = None,
        dtype: Any = None,
        axis_name: Hashable | None = None,
        center: bool = True,
        nonfinite: Nonfinite = "value",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        shape = check_integers(type(self).__name__, "num_features", num_features, low=0)
        self.num_features = as_tuples(num_features)
        self.use_running_average = use_running_average
        self.axis, self.axis_name = as_tuples(axis), as_tuples(axis_name)
        self.epsilon, self.clip, self.dtype = epsilon, clip, dtype
        self.center, self.nonfinite = center, nonfinite
        for name, value in first_moments(shape, jnp.result_type(float))._asdict().items():
            setattr(self, name, nnx.BatchStat(value))

    @property
    def moments(self) -> RunningMoments:
        """The layer's state, as `jaxnorm.unstandardize` takes it."""
        return RunningMoments(*(getattr(self, name)[...] for name in RunningMoments._fields))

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
            use_running_average: Whether to evaluate, if not as the attribute says.
            mask: Broadcasts against `x`, with size 1 on the features. Where it is false, values
                stay out of the moments.
        """
        given = self.use_running_average if use_running_average is None else use_running_average
        update = not check_flag(type(self).__name__, "use_running_average", given)
        update = update and not self.frozen
        y, moments = running_norm(self, self.moments, as_array(self, x), mask, update=update)
        if update:
            for name, value in moments._asdict().items():
                getattr(self, name).set_value(value)
        return y

    # nnx.view_info reads this docstring, and needs its arguments indented by two spaces.
    def set_view(self, use_running_average: bool | None = None) -> None:
        """Receives the options of `nnx.view`.

        Args:
          use_running_average: Whether to evaluate, which leaves the layer's state as it is.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average
