"""Statistics that span the shards of a mapped axis, with one exchange in each direction.

Summing `x` and `x ** 2` over shards would cancel at a large mean. Instead each shard writes its
moments into its own row of a table of zeros. The sum of the tables is exact, and every shard
pools the rows that concern it.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxnorm._core.meshes import vary_together
from jaxnorm._core.moments import Moments, pool, pool_by


@dataclass(frozen=True)
class Sync:
    """Which shards share their statistics.

    With ghost batches, axis 0 of a shard counts pieces of the batch. The pieces of all shards in
    a group stand in line, and each run of `pieces` of them is one ghost batch.
    """

    axis_name: tuple[Hashable, ...]
    groups: tuple[tuple[int, ...], ...]
    pieces: int | None = None

    @property
    def is_uniform(self) -> bool:
        """Whether every shard normalizes with the same statistics."""
        return self.pieces is None and len(self.groups) == 1

    def vmap_axes(self) -> tuple[Hashable, ...]:
        """The axes that are those of a `vmap`, rather than of `shard_map` or `pmap`."""
        manual = jax.sharding.get_abstract_mesh().manual_axes
        return tuple(name for name in self.axis_name if name not in manual)

    def total(self, values: Array, names: tuple[Hashable, ...] | None = None) -> Array:
        """The sum over all shards, or along some of the axes."""
        names = self.axis_name if names is None else names
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return lax.psum(values, names)
        for name in set(names) & set(self.vmap_axes()):
            values = _vmap_sum_p.bind(values, name=name)
        return lax.psum(values, tuple(name for name in names if name not in self.vmap_axes()))

    def without(self, *names: Hashable) -> "Sync | None":
        """What is left of a uniform exchange once it has been made along these axes."""
        rest = tuple(name for name in self.axis_name if name not in names)
        return Sync(rest, (tuple(range(lax.axis_size(rest))),)) if rest else None


def _sum_if_named(mapped: Any, arrays: Any, axes: Any, *, name: Hashable) -> tuple[Array, Any]:
    (values,), (axis,) = arrays, axes
    if mapped.name != name:
        return _vmap_sum_p.bind(values, name=name), axis
    return values * mapped.size if axis is None else values.sum(axis, values.dtype), None


# Inside `shard_map`, `lax.psum` takes the name of a `vmap` for one of the mesh, and fails.
_vmap_sum_p = Primitive("jaxnorm_vmap_sum")
_vmap_sum_p.def_abstract_eval(lambda values, name: values)
ad.deflinear2(_vmap_sum_p, lambda cotangent, _, name: [_vmap_sum_p.bind(cotangent, name=name)])
batching.fancy_primitive_batchers[_vmap_sum_p] = _sum_if_named


def _table(sync: Sync, values: Array) -> Array:
    """`values` from every shard of this one's group, along a new axis 0.

    A group that is shorter than the longest is filled up with rows of zeros.
    """
    if len(sync.groups) > 1 and not sync.vmap_axes():
        return _gather_in_groups(sync, values)
    shards, index = lax.axis_size(sync.axis_name), lax.axis_index(sync.axis_name)
    own_row = (jnp.arange(shards, dtype=index.dtype) == index).reshape(-1, *[1] * values.ndim)
    table = sync.total(jnp.where(own_row, values[None], 0))
    if sync.groups == (tuple(range(shards)),):
        return table
    # Groups are picked out here because no collective takes them under vmap.
    members = np.full((shards, max(map(len, sync.groups))), shards, np.int32)
    for group in sync.groups:
        members[group, : len(group)] = group
    return jnp.concatenate([table, jnp.zeros_like(table[:1])])[jnp.asarray(members)[index]]


def _gather_in_groups(sync: Sync, values: Array) -> Array:
    """`_table`, with traffic only within each group."""
    values = vary_together((values, lax.axis_index(sync.axis_name)))[0]
    longest = max(map(len, sync.groups))
    if all(len(group) == longest for group in sync.groups):
        return lax.all_gather(values, sync.axis_name, axis_index_groups=sync.groups)
    # all_gather needs equal groups. So each turn passes the values one place further round.
    turns = [values]
    for turn in range(1, longest):
        moves = [(g[i - turn], g[i]) for g in sync.groups if turn < len(g) for i in range(len(g))]
        turns.append(lax.ppermute(values, sync.axis_name, moves))
    order = np.tile(np.arange(longest, dtype=np.int32), (lax.axis_size(sync.axis_name), 1))
    for group in sync.groups:
        places = np.arange(len(group))
        order[group, : len(group)] = (places[:, None] - places) % len(group)
    return jnp.stack(turns)[jnp.asarray(order)[lax.axis_index(sync.axis_name)]]


def _own_pieces(sync: Sync, ghosts: Array, count: int) -> Array:
    """For each of this shard's `count` pieces, the entry of the ghost batch that it is part of."""
    rank = {shard: i for group in sync.groups for i, shard in enumerate(group)}
    pieces = np.add.outer([rank[shard] * count for shard in sorted(rank)], np.arange(count))
    return ghosts[jnp.asarray(pieces // sync.pieces, jnp.int32)[lax.axis_index(sync.axis_name)]]


def _by_ghost(sync: Sync, table: Array) -> Array:
    """From (shards, pieces of a shard, ...) to (ghost batches, pieces of one, ...)."""
    assert sync.pieces is not None
    shards, count, *rest = table.shape
    return table.reshape(shards * count // sync.pieces, sync.pieces, *rest)


def merge_moments(sync: Sync, local: Moments) -> tuple[Moments, Moments]:
    """The moments of the whole group, and those among them that normalize this shard."""
    if sync.is_uniform and (names := sync.vmap_axes()):  # its sums are free, and a table is not
        local, rest = pool_by(local, partial(sync.total, names=names)), sync.without(*names)
        return (local, local) if rest is None else merge_moments(rest, local)
    table = _table(sync, jnp.stack([part.astype(local.mean.dtype) for part in local], axis=-1))
    table = table if sync.pieces is None else _by_ghost(sync, table)
    size, mean, var = jnp.unstack(table, axis=-1)
    merged = pool(Moments(size.real, mean, var.real), axis=0 if sync.pieces is None else 1)
    if sync.pieces is None:
        return merged, merged
    return merged, jax.tree.map(lambda part: _own_pieces(sync, part, len(local.mean)), merged)


def merge_sums(sync: Sync, *local: Array) -> tuple[Array, ...]:
    """Adds up arrays of the statistics' shape over the shards that share each statistic."""
    sums = jnp.stack(local, axis=-1)
    if sync.is_uniform:
        sums = sync.total(sums)
    elif sync.pieces is None:
        sums = _table(sync, sums).sum(0)
    elif sync.pieces > 1:
        sums = _own_pieces(sync, _by_ghost(sync, _table(sync, sums)).sum(1), len(sums))
    return jnp.unstack(sums, axis=-1)
