"""Recomputing the running statistics of a whole model from a stream of batches."""

import operator
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from jaxnorm._backends.spec import working_dtype
from jaxnorm._modules.batch import AVERAGED, POOLED
from jaxnorm._modules.bridges import converting, is_bridge_call

MOMENTS = ("mean", "var")

# By each layer's path, its moments and, while the batches run, its tally.
Layers = dict[tuple[Hashable, ...], dict[str, Array]]


def tally_name(pooled: bool) -> str:
    return POOLED if pooled else AVERAGED


def is_batch_norm(names: Collection[Hashable]) -> bool:
    """By the names of a layer's statistics. `RunningNorm` has a mean and a variance too."""
    return all(name in names for name in MOMENTS) and "mean_remainder" not in names


def carrying_tallies(pooled: bool, make_room: Callable[..., Any]) -> AbstractContextManager[None]:
    """Within it, the NNX model in each `ToLinen` is replaced by `make_room(model, pooled)`."""

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if not is_bridge_call(context):
            return method(*args, **kwargs)
        with converting(context.module, lambda model: make_room(model, pooled)):
            return method(*args, **kwargs)

    return nn.intercept_methods(intercept)


def recalibrated(
    layers: Layers,
    step: Callable[[list[dict[str, Array]], Any, tuple[Any, ...]], Any],
    carry: Any,
    batches: Iterable[Any],
    *,
    pooled: bool,
    progress: bool,
) -> Layers:
    """The new moments of `layers`.

    `step(states, carry, arguments)` runs the model on one batch, with `states` in place of the
    layers' own, in their order. It returns the next `states` and `carry`.
    """
    if not layers:
        raise ValueError("recalibrate: the model has no running statistics.")
    tally = tally_name(pooled)
    states = [_start(moments, tally) for moments in layers.values()]
    done = 0
    total = f"/{n}" if progress and (n := operator.length_hint(batches)) else ""
    for done, batch in enumerate(batches, 1):
        # Waiting only now lets this batch load while the last one runs, and no further ahead.
        jax.block_until_ready(states)
        states, carry = step(states, carry, batch if type(batch) is tuple else (batch,))
        if progress:
            print(f"\rrecalibrate: batch {done}{total}", end="", file=sys.stderr, flush=True)
    if not done:
        raise ValueError("recalibrate: batches is empty. Was the iterator already used up?")
    if progress:
        print(file=sys.stderr)
    results = dict(zip(layers, states, strict=True))
    _warn_of_missed([path for path, state in results.items() if jnp.any(state[tally] == 0)])
    return {path: _finish(layers[path], state, tally) for path, state in results.items()}


def _start(moments: dict[str, Array], tally: str) -> dict[str, Array]:
    state = {name: jnp.asarray(v, working_dtype(v.dtype)) for name, v in moments.items()}
    return state | {tally: jnp.zeros_like(state["var"])}


def _finish(old: dict[str, Array], state: dict[str, Array], tally: str) -> dict[str, Array]:
    def merge(before: Array, after: Array) -> Array:
        dtype = after.dtype if jnp.iscomplexobj(after) else before.dtype
        return jnp.where(state[tally] > 0, after.astype(dtype), jnp.asarray(before, dtype))

    return {name: merge(old[name], state[name]) for name in MOMENTS}


def _warn_of_missed(paths: list[tuple[Hashable, ...]]) -> None:
    if paths:
        names = ", ".join("/".join(map(str, path)) or "the model itself" for path in paths)
        warnings.warn(
            f"recalibrate: no values reached some statistics of {names}, so those are unchanged. "
            "The layer is Flax's own rather than jaxnorm's, or it was not called, or its input "
            "was masked or not finite. To skip a layer on purpose, give it frozen=True.",
            stacklevel=4,
        )
