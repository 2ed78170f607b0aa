"""The linen layers that keep running statistics."""

from dataclasses import field
from typing import Any

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from jaxnorm._backends.spec import Activation
from jaxnorm._core.checks import AxesLike
from jaxnorm._modules import batch
from jaxnorm._modules.options import Init, Limit, paper_dmax, paper_rmax
from jaxnorm.linen._store import LinenStore


class BatchNorm(nn.BatchNorm):
    """`jaxnorm.batch_norm` as a drop-in for `flax.linen.BatchNorm`, whose fields it inherits.

    It keeps `scale` and `bias` in `params`, and `mean` and `var` in `batch_stats`. Among Flax's
    fields, `axis` may be a tuple, `scale_init` and `bias_init` may be numbers or arrays, and
    `momentum=None` keeps a plain average over batches, as `finetune=True` does.

    Attributes:
        unbiased: Whether to store the unbiased variance as the running one, as PyTorch does.
        virtual_batch_size: In training, normalizes each run of this many examples apart.
        activation: `"relu"` or `"silu"`, applied to the result in the same pass.
        mean_init: The initial running mean: an initializer, a number or an array.
        var_init: The initial running variance, in the same forms.
        frozen: Whether to use the running statistics, and leave them alone, in every mode.

    Example:
        ```python
        import jax, jax.numpy as jnp
        from jaxnorm.linen import BatchNorm

        x, layer = jnp.array([[1.0], [3.0]]), BatchNorm(use_running_average=False, momentum=0.9)
        variables = layer.init(jax.random.key(0), x)
        y, updates = layer.apply(variables, x, mutable=["batch_stats"])
        assert jnp.allclose(updates["batch_stats"]["mean"], 0.2)
        ```
    """

    axis: AxesLike = -1  # type: ignore[assignment]
    momentum: ArrayLike | None = 0.99  # type: ignore[assignment]
    bias_init: Init = nn.initializers.zeros  # type: ignore[assignment]
    scale_init: Init = nn.initializers.ones  # type: ignore[assignment]
    unbiased: bool = field(default=False, kw_only=True)
    virtual_batch_size: int | None = field(default=None, kw_only=True)
    activation: Activation | None = field(default=None, kw_only=True)
    mean_init: Init = field(default=0.0, kw_only=True)
    var_init: Init = field(default=1.0, kw_only=True)
    frozen: bool = field(default=False, kw_only=True)

    @nn.compact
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
            use_running_average: Whether to evaluate. Set it here or as a field, not both.
            mask: Broadcasts against `x`. Where it is false, values stay out of the statistics.
            skip: An array of the shape of `x`, added before the activation in the same pass.
            update_stats: If false, a training call stores nothing and needs nothing mutable.
            finetune: Whether a training call makes the statistics the plain average over the
                batches so far. It counts them in the `finetune` collection, which must be
                mutable. Drop that collection to start afresh.
        """
        if self.use_running_average is not None:  # Flax refuses a mode that is given twice
            use_running_average = nn.merge_param(
                "use_running_average", self.use_running_average, use_running_average
            )
        limits = (self.rmax, self.dmax) if isinstance(self, BatchRenorm) else None
        call: Any = {"mask": mask, "skip": skip, "update_stats": update_stats, "finetune": finetune}
        return batch.batch_norm(LinenStore(self), x, limits, use_running_average, **call)


class BatchRenorm(BatchNorm):
    """`jaxnorm.batch_renorm`, with the fields and the call of `BatchNorm`.

    It also keeps `count`, its number of training steps, in `batch_stats`. Variables that lack
    it, such as batch norm's, start from step 0.

    Attributes:
        rmax: The limit on the ratio of deviations: a number, or a function of the step such as
            an Optax schedule. The default is the paper's; see `jaxnorm.renorm_schedule`.
        dmax: The limit on the difference of means, likewise.
    """

    rmax: Limit = field(default=paper_rmax, kw_only=True)
    dmax: Limit = field(default=paper_dmax, kw_only=True)
