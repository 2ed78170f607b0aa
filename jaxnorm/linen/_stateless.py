"""The linen layers without running statistics."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Activation
from jaxnorm._core.checks import AxesLike
from jaxnorm._functional.stateless import Modulation
from jaxnorm._modules import stateless
from jaxnorm._modules.options import LAST_AXIS, UNIT_GAIN, Init, resolve_axis
from jaxnorm.linen._store import LinenStore


def _apply_axis(layer: Any, *names: str) -> None:
    given = {name: getattr(layer, name) for name in names}
    for name, value in resolve_axis(type(layer).__name__, layer.axis, **given).items():
        object.__setattr__(layer, name, value)


class LayerNorm(nn.LayerNorm):
    """`jaxnorm.layer_norm` as a drop-in for `flax.linen.LayerNorm`, whose fields it inherits.

    `scale_init` and `bias_init` may also be numbers or arrays.

    Attributes:
        axis: Sets `feature_axes`, and `reduction_axes` too unless that is given.
        activation: `"relu"` or `"silu"`, applied last, in the same pass.
        scale_offset: Added to the scale, which by default starts at `1 - scale_offset`.
        cast_before_scale: Whether to round the normalized value to the output's dtype, and then
            apply the parameters in that dtype.

    Example:
        ```python
        import jax, jax.numpy as jnp
        from jaxnorm.linen import LayerNorm

        x = jnp.array([[1.0, 3.0]])
        y, variables = LayerNorm(scale_init=0.1).init_with_output(jax.random.key(0), x)
        assert jnp.allclose(y, jnp.array([[-0.1, 0.1]]))
        ```
    """

    bias_init: Init = nn.initializers.zeros  # type: ignore[assignment]
    scale_init: Init = UNIT_GAIN  # type: ignore[assignment]
    reduction_axes: AxesLike = LAST_AXIS
    feature_axes: AxesLike = LAST_AXIS
    axis: AxesLike | None = field(default=None, kw_only=True)
    activation: Activation | None = field(default=None, kw_only=True)
    scale_offset: float = field(default=0.0, kw_only=True)
    cast_before_scale: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _apply_axis(self, "feature_axes", "reduction_axes")
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        modulation: Modulation | None = None,
    ) -> Any:
        """Normalizes `x`.

        Args:
            x: The input.
            mask: Broadcasts against `x`. Where it is false, values stay out of the statistics.
            residual: An array of the shape of `x`, added to it first in the same pass.
            skip: An array of the shape of `x`, added before the activation in the same pass.
            modulation: `(scale, shift)`, which turn the result into `y * (1 + scale) + shift` in
                the same pass. Each is `None`, or shaped as `jaxnorm.layer_norm` takes its scale.

        Returns:
            `y`, or with a residual `(y, x + residual)`.
        """
        return stateless.layer_norm(LinenStore(self), x, mask, skip, modulation, residual)


class RMSNorm(nn.RMSNorm):
    """`jaxnorm.rms_norm` as a drop-in for `flax.linen.RMSNorm`, whose fields it inherits.

    It has the additions of `LayerNorm`, and these.

    Attributes:
        use_bias: Whether to add a learned `bias`.
        bias_init: An initializer, a number or an array.
    """

    use_bias: bool = field(default=False, kw_only=True)
    bias_init: Init = field(default=nn.initializers.zeros, kw_only=True)
    scale_init: Init = UNIT_GAIN  # type: ignore[assignment]
    reduction_axes: AxesLike = LAST_AXIS
    feature_axes: AxesLike = LAST_AXIS
    axis: AxesLike | None = field(default=None, kw_only=True)
    activation: Activation | None = field(default=None, kw_only=True)
    scale_offset: float = field(default=0.0, kw_only=True)
    cast_before_scale: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _apply_axis(self, "feature_axes", "reduction_axes")
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        modulation: Modulation | None = None,
    ) -> Any:
        """Normalizes `x`. The arguments and the result are those of `LayerNorm`."""
        store = LinenStore(self)
        return stateless.layer_norm(store, x, mask, skip, modulation, residual, center=False)


class GroupNorm(nn.GroupNorm):
    """`jaxnorm.group_norm` as a drop-in for `flax.linen.GroupNorm`, whose fields it inherits.

    `scale_init` and `bias_init` may also be numbers or arrays.

    Attributes:
        axis: The channel axis: 1 for channels-first input.
        activation: As for `LayerNorm`.
        scale_offset: Likewise.
    """

    bias_init: Init = nn.initializers.zeros  # type: ignore[assignment]
    scale_init: Init = UNIT_GAIN  # type: ignore[assignment]
    axis: int = field(default=-1, kw_only=True)
    activation: Activation | None = field(default=None, kw_only=True)
    scale_offset: float = field(default=0.0, kw_only=True)

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        modulation: Modulation | None = None,
    ) -> Array:
        """Normalizes `x`. The arguments are those of `LayerNorm`."""
        store = LinenStore(self)
        return stateless.group_norm(store, x, mask, skip, modulation, group_size=self.group_size)


class InstanceNorm(nn.InstanceNorm):
    """`jaxnorm.instance_norm` as a drop-in for `flax.linen.InstanceNorm`, whose fields it inherits.

    `scale_init` and `bias_init` may also be numbers or arrays.

    Attributes:
        axis: Another name for `feature_axes`.
        activation: As for `LayerNorm`.
        scale_offset: Likewise.
    """

    bias_init: Init = nn.initializers.zeros  # type: ignore[assignment]
    scale_init: Init = UNIT_GAIN  # type: ignore[assignment]
    feature_axes: AxesLike = LAST_AXIS
    axis: AxesLike | None = field(default=None, kw_only=True)
    activation: Activation | None = field(default=None, kw_only=True)
    scale_offset: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        _apply_axis(self, "feature_axes")
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        modulation: Modulation | None = None,
    ) -> Array:
        """Normalizes `x`. The arguments are those of `LayerNorm`."""
        return stateless.instance_norm(LinenStore(self), x, mask, skip, modulation)


class LocalResponseNorm(nn.Module):
    """`jaxnorm.local_response_norm` as a module. It has no variables.

    Attributes:
        size: An int reaches `size // 2` channels to each side; a pair is `(before, after)`.
        k: The offset.
        alpha: The weight of the sum of squares. It is not divided by the size.
        beta: The exponent.
        axis: The channel axis.
    """

    size: int | Sequence[int] = 5
    k: float = 2.0
    alpha: float = 1e-4
    beta: float = 0.75
    axis: int = -1

    def __call__(self, x: ArrayLike) -> Array:
        """Normalizes `x`. Integers become float32."""
        return stateless.local_response_norm(self, x)
