// The channel kernel's four sweeps over a tile. They are all of it that depends on the dtypes.
#pragma once

#include <memory>

#include "tiling.h"

namespace jaxnorm {

template <class T>
struct TileSweeps {
  virtual ~TileSweeps() = default;

  // Each channel's mean and variance. Returns how many positions count, and overwrites the table.
  virtual double measure(Tile<T> tile, Table<T> table, Sums moments, Index worker) const = 0;
  virtual void write_y(Tile<T> tile, Table<T> table, Index worker) const = 0;
  // Adds to each channel's sums of dz and of dz * h.
  virtual void sum_grads(Tile<T> tile, Table<T> table, Sums sums, Index worker) const = 0;
  virtual void write_dx(Tile<T> tile, Table<T> table, Index worker) const = 0;
};

// Takes the call's buffers of the size of x. `lines` is the scratch for `Lanes`.
template <class T>
std::unique_ptr<TileSweeps<T>> make_tile_sweeps(const Call& call, const Tiling& tiling,
                                                const Scratch<T>& lines);

}  // namespace jaxnorm
