"""The NNX layers that keep running statistics."""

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
from jaxnorm._modules import batch
from jaxnorm._modules.options import Init, Limit, are_default_moments, paper_dmax, paper_rmax
from jaxnorm.nnx._store import (
    NO_METADATA,
    FinetuneCount,
    GuardsItsOptions,
    Metadata,
    NnxStore,
    construct,
    variable_shape,
)


class BatchNorm(nnx.BatchNorm, GuardsItsOptions):
    """`jaxnorm.batch_norm` as a drop-in for `flax.nnx.BatchNorm`.

    Arguments not listed here are Flax's.

    Args:
        num_features: The number of features. For several feature axes, either their product,
            which gives flat variables, or their shape.
        axis: The feature axis, or a tuple of them.
        momentum: The weight of the old statistics in an update. `None` keeps a plain average
            over batches, as `finetune=True` does.
        bias_init: An initializer, a number or an array.
        scale_init: Likewise.
        unbiased: Whether to store the unbiased variance as the running one, as PyTorch does.
        virtual_batch_size: In training, normalizes each run of this many examples apart.
        activation: `"relu"` or `"silu"`, applied to the result in the same pass.
        mean_init: The initial running mean: an initializer, a number or an array.
        var_init: The initial running variance, in the same forms.
        frozen: Whether to use the running statistics, and leave them alone, in every mode.
            `train()` and `eval()` do not change it.

    Example:
        ```python
        import jax.numpy as jnp
        from flax import nnx
        from jaxnorm.nnx import BatchNorm

        layer = BatchNorm(1, momentum=0.9, rngs=nnx.Rngs(0))
        y = layer(jnp.array([[1.0], [3.0]]))
        assert jnp.allclose(layer.mean[...], 0.2)
        ```
    """

    # For a layer of Flax's that `patch` gave this class.
    unbiased = False
    virtual_batch_size: int | None = None
    activation: Activation | None = None
    frozen = False
    counts_from_defaults = False  # see `Store.starts_from_defaults`

    def __init__(
        self,
        num_features: int | Sequence[int],
        *,
        use_running_average: bool | None = False,
        axis: AxesLike = -1,
        momentum: ArrayLike | None = 0.99,
        epsilon: float = 1e-5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Init = initializers.zeros,
        scale_init: Init = initializers.ones,
        axis_name: Hashable | None = None,
        axis_index_groups: IndexGroups | None = None,
        use_fast_variance: bool = True,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        rngs: nnx.Rngs,
        bias_metadata: Metadata = NO_METADATA,
        scale_metadata: Metadata = NO_METADATA,
        unbiased: bool = False,
        virtual_batch_size: int | None = None,
        activation: Activation | None = None,
        mean_init: Init = 0.0,
        var_init: Init = 1.0,
        frozen: bool = False,
    ) -> None:
        construct(locals())
        if momentum is None:
            start_finetuning(self)
            self.counts_from_defaults = are_default_moments(mean_init, var_init)

    def __call__(
        self,
        x: ArrayLike,
        use_running_average: bool | None = None,
        *,
        mask: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        update_stats: bool = True,
        finetune: bool = False,
    ) -> Array:
        """Normalizes `x`.

        Args:
            x: The input.
            use_running_average: Whether to evaluate, if not as the attribute says.
            mask: Broadcasts against `x`. Where it is false, values stay out of the statistics.
            skip: An array of the shape of `x`, added before the activation in the same pass.
            update_stats: If false, a training call stores nothing.
            finetune: Whether a training call makes the statistics the plain average over the
                batches so far. See `start_finetuning`.
        """
        given = self.use_running_average if use_running_average is None else use_running_average
        limits = (self.rmax, self.dmax) if isinstance(self, BatchRenorm) else None
        call: Any = {"mask": mask, "skip": skip, "update_stats": update_stats, "finetune": finetune}
        return batch.batch_norm(NnxStore(self), x, limits, given, **call)

    # nnx.view_info reads this docstring, and needs its arguments indented by two spaces.
    def set_view(self, use_running_average: bool | None = None, frozen: bool | None = None) -> None:
        """Receives the options of `nnx.view`.

        Args:
          use_running_average: Whether to evaluate.
          frozen: Whether to evaluate, and store nothing, in every mode.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average
        if frozen is not None:
            self.frozen = frozen


class BatchRenorm(BatchNorm):
    """`jaxnorm.batch_renorm`. It also keeps `count`, a `BatchStat` of its training steps.

    Args:
        num_features: As for `BatchNorm`.
        rmax: The limit on the ratio of deviations: a number, or a function of the step such as
            an Optax schedule. The default is the paper's; see `jaxnorm.renorm_schedule`.
        dmax: The limit on the difference of means, likewise.
        **options: Those of `BatchNorm`, `rngs` among them.
    """

    def __init__(
        self,
        num_features: int | Sequence[int],
        *,
        rmax: Limit = paper_rmax,
        dmax: Limit = paper_dmax,
        **options: Any,
    ) -> None:
        super().__init__(num_features, **options)
        self.rmax, self.dmax = rmax, dmax
        self.count = nnx.BatchStat(jnp.zeros((), jnp.int32))

    # `nnx.update` calls this for a key that we lack.
    def _graph_node_set_key(self, key: Any, value: Any) -> None:
        if key == batch.SBX_STEPS:
            steps = value[...] if isinstance(value, nnx.Variable) else value
            self.count.set_value(jnp.asarray(steps, jnp.int32))
        else:
            super()._graph_node_set_key(key, value)


def start_finetuning(model: nnx.Module) -> None:
    """Starts a new fine-tuning average in every `BatchNorm` and `BatchRenorm` of `model`.

    Each gets a `FinetuneCount` of zero, so its next batch with `finetune=True` replaces its
    statistics. Eager calls add a missing counter themselves; calls under `jit` need this first.
    """
    layers = [layer for _, layer in nnx.iter_modules(model, graph=True)]
    if not (ours := [layer for layer in layers if isinstance(layer, BatchNorm)]):
        raise ValueError(
            f"start_finetuning: {type(model).__name__} has no BatchNorm of jaxnorm's. For Flax's "
            "own, use recalibrate, or patch the model first."
        )
    for layer in ours:
        stacked = layer.mean.ndim - len(variable_shape(layer.num_features))
        zeros = jnp.zeros(layer.mean.shape[:stacked], jnp.int32)
        setattr(layer, batch.FINETUNED, FinetuneCount(zeros))
        if layer.counts_from_defaults:
            layer.counts_from_defaults = False
