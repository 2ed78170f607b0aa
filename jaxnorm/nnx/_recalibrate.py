"""Recalibration of an NNX model."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core.scope import union_filters

from jaxnorm._modules.bridges import Path
from jaxnorm._modules.evaluation import FLAGS, evaluating
from jaxnorm._modules.recalibration import MOMENTS, Layers, extra_names, hand_written, recalibrated
from jaxnorm.linen._flax_batch import recalibrating as recalibrating_linen
from jaxnorm.nnx._freeze import has_moments, take_in
from jaxnorm.nnx._graph import members, owners, put, surround


def with_room_for_tallies(model: Any, pooled: bool) -> Any:
    """A `ToLinen` hands its NNX model only the variables that it has a place for. This adds one."""
    model = nnx.clone(model, variables=False, graph=True)
    _prepare(model)
    for owner in filter(has_moments, owners(model).values()):
        for name in extra_names(pooled):
            put(owner, name, nnx.BatchStat(jnp.zeros(members(owner)["var"].shape)))
    return model


def _prepare(copy: Any) -> None:
    """Reaches Flax's batch norms, and makes all other layers evaluate."""
    copy.eval()
    for _, layer in list(nnx.iter_modules(copy, graph=True)):
        if isinstance(layer, nnx.bridge.ToNNX):
            surround(layer, _call_storing)
        elif isinstance(layer, nnx.BatchNorm):
            take_in(layer)
        elif callable(layer) and inspect.signature(layer).parameters.keys() & FLAGS:
            surround(layer, _call_evaluating)  # an argument would override the attribute


def _call_evaluating(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = evaluating(call, args, kwargs)
    return call(*args, **kwargs)


def _call_storing(call: Callable[..., Any], /, *args: Any, mutable: Any = None, **kw: Any) -> Any:
    """Makes `batch_stats` mutable in a `ToNNX`, even in evaluation."""
    return call(*args, mutable=union_filters(mutable or False, "batch_stats"), **kw)


def _batch_layers(model: Any) -> dict[Path, Any]:
    """By path, NNX's batch norms, and whatever holds the statistics of a bridged linen one."""
    layers: dict[Path, Any] = {}
    for root, module in nnx.iter_modules(model, graph=True):
        if isinstance(module, nnx.BatchNorm):
            layers[root] = module
        elif isinstance(module, nnx.bridge.ToNNX):
            for path, owner in owners(module).items():
                if has_moments(owner):
                    layers[*root, *path] = owner
        elif has_moments(module):
            raise hand_written("/".join(map(str, root)) or "the root")
    return layers


def _read(layer: Any, names: Iterable[str]) -> dict[str, jax.Array]:
    return {name: members(layer)[name][...] for name in names}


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
        model: The model, in any mode. A copy of it runs, after `eval()`.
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
    originals = _batch_layers(model)

    @jax.jit
    def step(rest: Any, states: Any, streams: Any, arguments: Any) -> Any:
        copy: Any = nnx.merge(graphdef, streams, rest, copy=True)
        _prepare(copy)
        before = _batch_layers(copy)
        for path, state in zip(originals, states, strict=True):
            for name, value in state.items():
                # With the mean's type, the model's own transforms treat the tally as the mean.
                put(before[path], name, type(members(before[path])["mean"])(value))
        with recalibrating_linen(partial(with_room_for_tallies, pooled=pooled)):
            copy(*arguments, **call_kwargs)
        after = _batch_layers(copy)  # a bridge replaces its variables in a call
        states = [_read(after[path], state) for path, state in zip(originals, states, strict=True)]
        return states, nnx.state(copy, nnx.RngState, graph=True)

    layers: Layers = {path: _read(layer, MOMENTS) for path, layer in originals.items()}
    run = partial(step, rest)
    layers = recalibrated(layers, run, streams, batches, pooled=pooled, progress=progress)
    for path, moments in layers.items():
        for name, value in moments.items():
            members(originals[path])[name].set_value(value)
