"""Recalibration of a linen model."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.traverse_util import flatten_dict

from jaxnorm._modules.recalibration import (
    MOMENTS,
    Layers,
    is_batch_norm,
    recalibrated,
)
from jaxnorm.linen._bridge import with_room_for_tallies
from jaxnorm.linen._flax_batch import recalibrating


def recalibrate(
    model: nn.Module,
    variables: Mapping[str, Any],
    batches: Iterable[Any],
    *,
    pooled: bool = True,
    progress: bool = False,
    **call_kwargs: Any,
) -> Any:
    """Recomputes the running statistics of every `BatchNorm` and `BatchRenorm` in a model.

    Flax's own `BatchNorm` counts too. Whatever mode the model is called in, each batch norm that is
    not frozen normalizes with its batch's statistics, and the other layers evaluate: a field or an
    argument called `deterministic` or `use_running_average` is true. A layer that these calls do
    not use keeps its statistics, with a warning. Masks and `unbiased` apply. A value that is not
    finite is left out, and the rest of its batch counts.

    Args:
        model: The model.
        variables: All its variables.
        batches: Any iterable, read once. A tuple holds the positional arguments of one call, and
            anything else is the only one. Each new shape is compiled once.
        pooled: If true, gives the exact mean and variance of all values, whatever the batches'
            sizes. If false, gives the average of the batches' statistics, as fine-tuning does.
        progress: Whether to count the batches on standard error.
        **call_kwargs: Passed to `model.apply`. Keys in `rngs` are varied from batch to batch.

    Returns:
        `variables`, with new means and variances and nothing else changed.

    Example:
        ```python
        import jax, jax.numpy as jnp
        from jaxnorm.linen import BatchNorm, recalibrate

        model, batches = BatchNorm(), [jnp.zeros((4, 1)), jnp.full((2, 1), 6.0)]
        variables = model.init(jax.random.key(0), batches[0], use_running_average=True)
        stats = recalibrate(model, variables, batches)["batch_stats"]
        assert jnp.allclose(stats["mean"], 2) and jnp.allclose(stats["var"], 8)
        ```
    """
    stats = flatten_dict(nn.unbox(variables.get("batch_stats", {})))
    names: dict[Any, list[str]] = {}
    for *path, name in stats:
        names.setdefault(tuple(path), []).append(name)
    paths = [path for path in names if is_batch_norm(names[path])]
    rngs = call_kwargs.pop("rngs", None)

    @jax.jit
    def step(variables: Any, states: Any, index: Any, arguments: Any) -> Any:
        layers = dict(zip(paths, states, strict=True))
        with recalibrating(partial(with_room_for_tallies, pooled=pooled)):
            _, updates = model.apply(
                _with_stats(variables, layers),
                *arguments,
                rngs=jax.tree.map(lambda key: jax.random.fold_in(key, index), rngs),
                mutable=["batch_stats"],
                **call_kwargs,
            )
        new = flatten_dict(nn.unbox(updates["batch_stats"]))
        return [{name: new[*path, name] for name in layers[path]} for path in paths], index + 1

    layers = {path: {name: stats[*path, name] for name in MOMENTS} for path in paths}
    run = partial(step, jax.device_put(variables))  # NumPy arrays would be copied for each batch
    layers = recalibrated(layers, run, jnp.uint32(0), batches, pooled=pooled, progress=progress)
    return _with_stats(variables, layers)


def _with_stats(variables: Any, layers: Layers) -> Any:
    """A copy of `variables`, in the same containers and metadata, with the arrays of `layers`."""

    def put(node: Any, path: tuple[Any, ...], value: Any) -> Any:
        if not path:
            return value if node is None else nn.meta.replace_boxed(node, value)
        return type(node)({**node, path[0]: put(node.get(path[0]), path[1:], value)})

    for path, state in layers.items():
        for name, value in state.items():
            variables = put(variables, ("batch_stats", *path, name), value)
    return variables
