"""`patch` for linen."""

from collections.abc import Mapping
from typing import Any, TypeVar

from flax import linen as nn

from jaxnorm._modules.patching import Adapter, Adapters, check_adapters, check_model
from jaxnorm.linen._bridge import patch_nnx
from jaxnorm.linen._patched import UNCHECKED, blank, patched

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, adapters: Mapping[Any, Adapter] | None = None) -> Model:
    """Returns `model` with each of Flax's norms running as jaxnorm's.

    The result has the same variables, fields and methods, and `model` is unchanged. Linen knows its
    layers only during a call, so if there is nothing to patch, the warning comes from the first
    `init` or `apply`. It misses a method called through the class, as `Model.encode(bound, x)`.

    Flax's weight wrappers stay as they are, and so does a norm with any of these:

    - A `__call__` of its own and no adapter, or an attribute named like one of jaxnorm's options.
    - An `epsilon` or a `momentum` that is out of range or no plain number.
    - `force_float32_reductions=False`, or `axis_index_groups` without an `axis_name`.
    - Axes that are empty or repeated, as for an `InstanceNorm` with no spatial axis.

    Args:
        model: The model.
        adapters: Maps a hand-written class to a function that replaces its `__call__`, also in
            subclasses. The function gets the bound layer and then the arguments of the call.

    Example:
        ```python
        import jax, jax.numpy as jnp, jaxnorm
        from flax import linen as nn
        from jaxnorm.linen import patch

        model, x = nn.Sequential([nn.Dense(4), nn.LayerNorm()]), jnp.ones((2, 3))
        variables = model.init(jax.random.key(0), x)
        assert len(jaxnorm.explain(patch(model).apply, variables, x)) == 1
        ```
    """
    check_model("patch", model, "linen")
    result = patched(model, check_adapters("patch", adapters), patch_nnx)
    vars(result)[UNCHECKED] = True
    return result


def _blank(cls: type, adapters: Adapters) -> Any:
    """Pickles of format 3 name this."""
    return blank(cls, adapters, patch_nnx)
