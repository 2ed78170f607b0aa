"""Moves a tile between memory and a block's registers, and sums it by row and by column.

Nothing is read or written out of bounds. Instead the last part of a row, and the last tile of a
member, overlap what comes before. Values in an overlap are stored twice but summed once.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxnorm._backends.gpu.tiles import Tiles

Ref = Any

_LONGEST_SUMMED_VECTOR = 4  # Mosaic sums no longer float32 vector across warps


def _read(ref: Ref, layout: Any) -> Array:
    load: Any = plgpu.load  # its signature differs in the oldest JAX, which mypy may be reading
    return load(ref, layout=layout, optimized=False)


def write(ref: Ref, index: Any, values: Array) -> None:
    """`ref[index] = values`, even where that fills part of a sector or meets bank conflicts."""
    if values.ndim and hasattr(plgpu, "store"):  # where this exists, assignment refuses those
        plgpu.store(ref.at[index], values, optimized=False)
    else:
        ref[index] = values


def _layout(tiles: Tiles, length: int, vector: int) -> Any:
    """Gives each row to `team` consecutive threads."""
    if tiles.height == 1:
        return plgpu.Layout.WG_STRIDED((length,), vector)
    lanes = min(tiles.team, 32)  # of one warp, in one row
    shapes = (
        (tiles.height, tiles.team * vector),  # what the block holds in one turn
        (32 // lanes, lanes * vector),  # a warp
        (1, vector),  # a thread
    )
    general: Any = plgpu.Layout.TILED(
        plgpu.Tiling(shapes), (-6, -5), (-4, -3), -1, _check_canonical=False
    )
    plain = general.to_mgpu().canonicalize()  # Mosaic wants axes of size 1 left out
    return plgpu.Layout.TILED(plain.tiling, plain.warp_dims, plain.lane_dims, plain.vector_dim)


class Part:
    """One span of columns of a tile. Its values are float32, of shape `(height, length)`.

    Mosaic has no layout for an array of one value. So a tile of one row has no row axis, and its
    statistics are scalars.
    """

    def __init__(self, tiles: Tiles, start: int, length: int) -> None:
        self.flat = tiles.height == 1
        self.shape = (length,) if self.flat else (tiles.height, length)
        self.columns = pl.ds(start, length)
        self.repeated = tiles.spans[0][1] - start if start else 0
        self.layout = _layout(tiles, length, tiles.vector)
        self._summing_layout = _layout(tiles, length, min(tiles.vector, _LONGEST_SUMMED_VECTOR))

    def _placed(self, values: Array) -> Array:
        return plgpu.layout_cast(values, self.layout)

    def _from(self, first: int | Array, axis: int, values: Array) -> Array:
        """`values`, with zeros before the index `first` on an axis."""
        index = self._placed(lax.broadcasted_iota(jnp.int32, self.shape, axis))
        return jnp.where(index >= first, values, 0)

    def zeros(self) -> Array:
        return self._placed(jnp.zeros(self.shape, jnp.float32))

    def read(self, ref: Ref) -> Array:
        """All of a `ref` that has this part's shape."""
        return _read(ref, self.layout)

    def load(self, rows: Ref) -> Array:
        return self.read(rows.at[..., self.columns])

    def store(self, rows: Ref, values: Array) -> None:
        write(rows, (..., self.columns), values.astype(rows.dtype))

    def load_parameter(self, ref: Ref) -> Array:
        """A value for each column, repeated in every row."""
        if self.flat:
            return self.load(ref)
        values = _read(ref.at[self.columns], self.layout.reduce(0))
        return self._placed(lax.broadcast_in_dim(values, self.shape, (1,)))

    def load_statistic(self, ref: Ref, rows: Any) -> Array:
        if self.flat:
            return ref[rows]
        return _read(ref.at[rows], self.layout.reduce(1))

    def spread(self, statistic: Array) -> Array:
        """A value for each row, repeated in every column."""
        return self._placed(lax.broadcast_in_dim(statistic, self.shape, () if self.flat else (0,)))

    def row_sums(self, values: Array) -> Array:
        if self.repeated:
            values = self._from(self.repeated, values.ndim - 1, values)
        return values.sum(-1)

    def without_rows(self, repeated: Array, values: Array) -> Array:
        return values if self.flat else self._from(repeated, 0, values)

    def column_sums(self, ref: Ref) -> Array:
        """Of a `ref` that has this part's shape."""
        values = _read(ref, self._summing_layout)
        return values if self.flat else values.sum(0)


def parts_of(tiles: Tiles) -> list[Part]:
    return [Part(tiles, *span) for span in tiles.spans]


def rows_of(tiles: Tiles, index: Array) -> tuple[Any, Array]:
    """The rows of the tile at `index`, and how many of them the tile before it has too."""
    first = jnp.minimum(index * tiles.height, tiles.rows - tiles.height)
    return first if tiles.height == 1 else pl.ds(first, tiles.height), index * tiles.height - first


def row_means(tiles: Tiles, values: list[Array]) -> Array:
    """The mean of each row, from an array for each part."""
    first, *rest = (part.row_sums(v) for part, v in zip(parts_of(tiles), values, strict=True))
    return sum(rest, first) * (1 / tiles.width)
