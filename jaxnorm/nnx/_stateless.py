"""The NNX layers without running statistics."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array
from jax.nn import initializers
from jax.typing import ArrayLike, DTypeLike

from jaxnorm._backends.spec import Activation
from jaxnorm._core.checks import AxesLike, IndexGroups
from jaxnorm._functional.stateless import Modulation
from jaxnorm._modules import stateless
from jaxnorm._modules.options import (
    LAST_AXIS,
    UNIT_GAIN,
    Init,
    as_tuples,
    count_groups,
    resolve_axis,
)
from jaxnorm.nnx._store import NO_METADATA, GuardsItsOptions, Metadata, NnxStore, construct


class _Additions(GuardsItsOptions):
    """Our options' defaults, for a layer that `patch` gave our class, or pickled without them."""

    activation: Activation | None = None
    scale_offset = 0.0
    cast_before_scale = False


def _with_axes(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, in which `axis` has become Flax's options."""
    rest = {name: value for name, value in arguments.items() if name != "axis"}
    given = {name: rest[name] for name in ("feature_axes", "reduction_axes") if name in rest}
    return rest | resolve_axis(type(rest["self"]).__name__, arguments["axis"], **given)


class LayerNorm(nnx.LayerNorm, _Additions):
    """`jaxnorm.layer_norm` as a drop-in for `flax.nnx.LayerNorm`.

    Arguments not listed here are Flax's.

    Args:
        num_features: The number of features. For several feature axes, either their product,
            which gives flat parameters as in Flax, or their shape.
        bias_init: An initializer, a number or an array.
        scale_init: Likewise.
        axis: Sets `feature_axes`, and `reduction_axes` too unless that is given.
        activation: `"relu"` or `"silu"`, applied last, in the same pass.
        scale_offset: Added to the scale, which by default starts at `1 - scale_offset`.
        cast_before_scale: Whether to round the normalized value to the output's dtype, and then
            apply the parameters in that dtype.

    Example:
        ```python
        import jax.numpy as jnp
        from flax import nnx
        from jaxnorm.nnx import LayerNorm

        layer = LayerNorm(2, scale_init=0.1, rngs=nnx.Rngs(0))
        assert jnp.allclose(layer(jnp.array([1.0, 3.0])), jnp.array([-0.1, 0.1]))
        ```
    """

    def __init__(
        self,
        num_features: int | Sequence[int],
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Init = initializers.zeros,
        scale_init: Init = UNIT_GAIN,
        reduction_axes: AxesLike = LAST_AXIS,
        feature_axes: AxesLike = LAST_AXIS,
        axis_name: Hashable | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Metadata = NO_METADATA,
        scale_metadata: Metadata = NO_METADATA,
        axis: AxesLike | None = None,
        activation: Activation | None = None,
        scale_offset: float = 0.0,
        cast_before_scale: bool = False,
    ) -> None:
        construct(_with_axes(locals()))

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        residual: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        modulation: Modulation | None = None,
    ) -> Any:
        """Returns `y`, or with a `residual` the pair `(y, x + residual)`, from one pass.

        The arguments are those of `jaxnorm.linen.LayerNorm`.
        """
        return stateless.layer_norm(NnxStore(self), x, mask, skip, modulation, residual)


class RMSNorm(nnx.RMSNorm, _Additions):
    """`jaxnorm.rms_norm` as a drop-in for `flax.nnx.RMSNorm`.

    It has the additions of `LayerNorm`, and with `use_bias=True` a learned `bias`.
    """

    def __init__(
        self,
        num_features: int | Sequence[int],
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_scale: bool = True,
        scale_init: Init = UNIT_GAIN,
        reduction_axes: AxesLike = LAST_AXIS,
        feature_axes: AxesLike = LAST_AXIS,
        axis_name: Hashable | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        scale_metadata: Metadata = NO_METADATA,
        axis: AxesLike | None = None,
        activation: Activation | None = None,
        scale_offset: float = 0.0,
        cast_before_scale: bool = False,
        use_bias: bool = False,
        bias_init: Init = initializers.zeros,
        bias_metadata: Metadata = NO_METADATA,
    ) -> None:
        construct(_with_axes(locals()))

    def __call__(
        self,
        x: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        residual: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        modulation: Modulation | None = None,
    ) -> Any:
        """Normalizes `x`. The arguments and the result are those of `LayerNorm`."""
        store = NnxStore(self)
        return stateless.layer_norm(store, x, mask, skip, modulation, residual, center=False)


class GroupNorm(nnx.GroupNorm, _Additions):
    """`jaxnorm.group_norm` as a drop-in for `flax.nnx.GroupNorm`.

    Arguments not listed here are Flax's.

    Args:
        bias_init: An initializer, a number or an array.
        scale_init: Likewise.
        axis: The channel axis: 1 for channels-first input.
        activation: As for `LayerNorm`.
        scale_offset: Likewise.
    """

    axis = -1  # for a layer of Flax's that `patch` gave this class

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Init = initializers.zeros,
        scale_init: Init = UNIT_GAIN,
        reduction_axes: AxesLike | None = None,
        axis_name: Hashable | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Metadata = NO_METADATA,
        scale_metadata: Metadata = NO_METADATA,
        axis: int = -1,
        activation: Activation | None = None,
        scale_offset: float = 0.0,
    ) -> None:
        num_groups = count_groups(num_features, num_groups, group_size)
        construct(locals() | {"group_size": num_features // num_groups, "feature_axis": axis})

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        modulation: Modulation | None = None,
    ) -> Array:
        """Normalizes `x`. The arguments are those of `LayerNorm`."""
        return stateless.group_norm(NnxStore(self), x, mask, skip, modulation)


class InstanceNorm(nnx.InstanceNorm, _Additions):
    """`jaxnorm.instance_norm` as a drop-in for `flax.nnx.InstanceNorm`.

    The additions are those of `LayerNorm`, less `cast_before_scale`. `axis` sets `feature_axes`.
    """

    def __init__(
        self,
        num_features: int | Sequence[int],
        *,
        epsilon: float = 1e-6,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Init = initializers.zeros,
        scale_init: Init = UNIT_GAIN,
        feature_axes: AxesLike = LAST_AXIS,
        axis_name: Hashable | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Metadata = NO_METADATA,
        scale_metadata: Metadata = NO_METADATA,
        axis: AxesLike | None = None,
        activation: Activation | None = None,
        scale_offset: float = 0.0,
    ) -> None:
        construct(_with_axes(locals()))

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        modulation: Modulation | None = None,
    ) -> Array:
        """Normalizes `x`. The arguments are those of `LayerNorm`."""
        return stateless.instance_norm(NnxStore(self), x, mask, skip, modulation)


class LocalResponseNorm(nnx.Module):
    """`jaxnorm.local_response_norm`, with that function's options. It has no variables.

    `rngs` is unused. It is accepted so that code can build any layer in the same way.
    """

    def __init__(
        self,
        *,
        size: int | Sequence[int] = 5,
        k: float = 2.0,
        alpha: float = 1e-4,
        beta: float = 0.75,
        axis: int = -1,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.size, self.axis = as_tuples(size), as_tuples(axis)
        self.k, self.alpha, self.beta = k, alpha, beta

    def __call__(self, x: ArrayLike) -> Array:
        """Normalizes `x`. Integers become float32."""
        return stateless.local_response_norm(self, x)
