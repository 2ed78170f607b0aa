"""Recomputing the running statistics of a whole model from a stream of batches."""

import operator
import sys
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm._backends.spec import working_dtype
from jaxnorm._core.moments import Moments
from jaxnorm._functional.rounding import Total, add
from jaxnorm._functional.stats import bessel
from jaxnorm._functional.update_moments import absorb
from jaxnorm._modules.batch import AVERAGED, BIASED, FOREIGN, POOLED, ROLE, UNBIASED, UNCALLED
from jaxnorm._modules.bridges import Path

MOMENTS = ("mean", "var")

# By each layer's path, its moments and, while the batches run, its tally.
Layers = dict[Path, dict[str, Array]]


def extra_names(pooled: bool) -> tuple[str, str]:
    """What a layer has beside its moments while the batches run."""
    return POOLED if pooled else AVERAGED, ROLE


def is_batch_norm(names: Collection[Hashable]) -> bool:
    """By the names of a layer's statistics. `RunningNorm` has a mean and a variance too."""
    return all(name in names for name in MOMENTS) and "mean_remainder" not in names


class _Sums(NamedTuple):
    """One layer's batches so far. The layer itself sees each batch as the first."""

    size: Total
    mean: Total
    var: Total
    role: Array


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
    layers' own, in their order. It returns those `states` afterwards, and the next `carry`.
    """
    if not layers:
        raise ValueError("recalibrate: the model has no running statistics.")
    starts = [_start(moments, pooled) for moments in layers.values()]
    sums, done = None, 0
    total = f"/{n}" if progress and (n := operator.length_hint(batches)) else ""
    for done, batch in enumerate(batches, 1):
        # Waiting only now lets this batch load while the last one runs, and no further ahead.
        jax.block_until_ready(sums)
        states, carry = step(starts, carry, batch if type(batch) is tuple else (batch,))
        sums = _accumulate(pooled, sums or list(map(_nothing, states)), states)
        if progress:
            print(f"\rrecalibrate: batch {done}{total}", end="", file=sys.stderr, flush=True)
    if sums is None:
        raise ValueError("recalibrate: batches is empty. Was the iterator already used up?")
    if progress:
        print(file=sys.stderr)
    results = dict(zip(layers, sums, strict=True))
    _check_reach(results)
    return {path: _finish(path, layers[path], sums, pooled) for path, sums in results.items()}


def _start(moments: dict[str, Array], pooled: bool) -> dict[str, Array]:
    state = {name: jnp.asarray(v, working_dtype(v.dtype)) for name, v in moments.items()}
    return state | dict.fromkeys(extra_names(pooled), jnp.zeros_like(state["var"]))


def _nothing(state: dict[str, Array]) -> _Sums:
    mean, var = (jnp.zeros_like(state[name]) for name in MOMENTS)
    return _Sums(Total(var, var), Total(mean, mean), Total(var, var), jnp.zeros_like(state[ROLE]))


def _correction(size: Array, role: Array, pooled: bool) -> Array:
    return jnp.where(role == UNBIASED, bessel(size, pooled), 1)


@partial(jax.jit, static_argnums=0)
def _accumulate(pooled: bool, sums: list[_Sums], states: list[dict[str, Array]]) -> list[_Sums]:
    def one(old: _Sums, state: dict[str, Array]) -> _Sums:
        size, role = state[extra_names(pooled)[0]].astype(old.var.value.dtype), state[ROLE]
        batch = Moments(size, state["mean"], state["var"] / _correction(size, role, pooled))
        mean, var = absorb(old.size.value, old.mean, old.var, batch)
        if not pooled:  # the variances are averaged, as the means are
            var, _ = absorb(old.size.value, old.var, old.var, batch._replace(mean=batch.var))
        mean, var = jax.tree.map(partial(jnp.where, size > 0), (mean, var), (old.mean, old.var))
        return _Sums(add(old.size, size), mean, var, jnp.maximum(old.role, role))

    return list(map(one, sums, states))


def _name(path: Path) -> str:
    return "/".join(map(str, path)) or "the model itself"


def _finish(path: Path, old: dict[str, Array], sums: _Sums, pooled: bool) -> dict[str, Array]:
    def merge(before: Array, after: Array) -> Array:
        is_wider = jnp.iscomplexobj(after) or after.dtype.itemsize == 8
        dtype = after.dtype if is_wider else before.dtype
        after, is_reached = after.astype(dtype), sums.size.value > 0
        if jnp.any(is_reached & ~jnp.isfinite(after)):
            raise ValueError(
                f"recalibrate: the statistics of {_name(path)} overflow {dtype}. Keep them in a "
                "wider dtype, or leave out the batches whose values are so large."
            )
        return jnp.where(is_reached, after, jnp.asarray(before, dtype))

    var = sums.var.value * _correction(sums.size.value, sums.role, pooled)
    return {"mean": merge(old["mean"], sums.mean.value), "var": merge(old["var"], var)}


def hand_written(where: str) -> ValueError:
    return ValueError(
        f"recalibrate: the batch norm at {where} is hand-written, so its statistics cannot be "
        "recomputed. Use Flax's BatchNorm or jaxnorm's there."
    )


def _check_reach(results: dict[Path, _Sums]) -> None:
    def names_where(condition: Callable[[_Sums], Array]) -> str:
        paths = [path for path, sums in results.items() if jnp.any(condition(sums))]
        return ", ".join(map(_name, paths))

    if names := names_where(lambda sums: (sums.role >= BIASED) & (sums.size.value == 0)):
        raise ValueError(
            f"recalibrate: no value reached some statistics of {names}, because their input was "
            "always masked or not finite. Pass other batches, or freeze the layer."
        )
    if names := names_where(lambda sums: sums.role == FOREIGN):
        raise hand_written(names)
    if not names_where(lambda sums: sums.size.value > 0):
        raise ValueError(
            "recalibrate: every batch norm is frozen or was not called, so nothing would change. "
            "Set frozen=False on those that you want to recalibrate."
        )
    if names := names_where(lambda sums: sums.role == UNCALLED):
        warnings.warn(
            f"recalibrate: these calls do not use {names}, so those statistics are unchanged. To "
            "reach them, recalibrate again with the arguments of a call that does.",
            stacklevel=4,
        )
