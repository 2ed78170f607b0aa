"""Recalibration of an NNX model."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
from flax import nnx

from jaxnorm._modules.recalibration import MOMENTS, Layers, recalibrated


def _batch_layers(model: Any) -> dict[Any, Any]:
    modules = nnx.iter_modules(model, graph=True)
    return {path: layer for path, layer in modules if isinstance(layer, nnx.BatchNorm)}


def recalibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    pooled: bool = True,
    progress: bool = False,
    **call_kwargs: Any,
) -> None:
    """Recomputes, in place, the running statistics of every `BatchNorm` and `BatchRenorm`.

    Nothing else in the model changes: not its mode, its counters or its random streams. The
    behaviour and the options are those of `jaxnorm.linen.recalibrate`.

    Args:
        model: The model. Put it in evaluation mode to keep dropout off.
        batches: Any iterable, read once. A tuple holds the positional arguments of one call.
        pooled: Whether to pool all values, rather than average the batches' statistics.
        progress: Whether to count the batches on standard error.
        **call_kwargs: Passed to each call of the model.

    Example:
        ```python
        import jax.numpy as jnp
        from flax import nnx
        from jaxnorm.nnx import BatchNorm, recalibrate

        model = BatchNorm(1, rngs=nnx.Rngs(0))
        recalibrate(model, [jnp.zeros((4, 1)), jnp.full((2, 1), 6.0)])
        assert jnp.allclose(model.mean[...], 2) and jnp.allclose(model.var[...], 8)
        ```
    """
    parts: Any = nnx.split(model, nnx.RngState, ..., graph=True)
    graphdef, streams, rest = parts

    @jax.jit
    def step(rest: Any, states: Any, streams: Any, arguments: Any) -> Any:
        copy: Any = nnx.merge(graphdef, streams, rest, copy=True)
        pairs = list(zip(_batch_layers(copy).values(), states, strict=True))
        for layer, state in pairs:
            for name, value in state.items():
                # With the mean's type, the model's own transforms treat the tally as the mean.
                setattr(layer, name, type(layer.mean)(value))
        copy(*arguments, **call_kwargs)
        states = [{name: getattr(layer, name)[...] for name in state} for layer, state in pairs]
        return states, nnx.state(copy, nnx.RngState, graph=True)

    owners = _batch_layers(model)
    layers: Layers = {
        path: {name: getattr(layer, name)[...] for name in MOMENTS}
        for path, layer in owners.items()
    }
    run = partial(step, rest)
    layers = recalibrated(layers, run, streams, batches, pooled=pooled, progress=progress)
    for path, moments in layers.items():
        for name, value in moments.items():
            getattr(owners[path], name).set_value(value)
