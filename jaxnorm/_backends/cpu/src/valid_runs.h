// Sweeps under a mask of whole rows. Padding usually comes in one piece, so most of a tile is long
// runs of valid rows, and those can take the faster loops that know no mask.
#pragma once

#include <utility>

#include "sweeps.h"

namespace jaxnorm {

template <class T>
class ValidRunSweeps final : public Sweeps<T> {
  // A shorter run does not repay the start of another loop.
  static constexpr Index kLeastRows = 16;

 public:
  ValidRunSweeps(std::unique_ptr<Sweeps<T>> masked, std::unique_ptr<Sweeps<T>> unmasked)
      : masked_(std::move(masked)), unmasked_(std::move(unmasked)) {}

  double measure(Tile<T> tile, Table<T> table, Sums moments, Index worker) const override {
    return masked_->measure(tile, table, moments, worker);
  }

  void write_y(Tile<T> tile, Table<T> table, Index worker) const override {
    for_parts(tile, [&](auto& sweeps, Tile<T> part) { sweeps.write_y(part, table, worker); });
  }

  void sum_grads(Tile<T> tile, Table<T> table, Sums sums, Index worker) const override {
    for_parts(tile,
              [&](auto& sweeps, Tile<T> part) { sweeps.sum_grads(part, table, sums, worker); });
  }

  void write_dx(Tile<T> tile, Table<T> table, Index worker) const override {
    for_parts(tile, [&](auto& sweeps, Tile<T> part) { sweeps.write_dx(part, table, worker); });
  }

 private:
  // Calls visit(sweeps, part) for each long valid run, and for what lies between them.
  template <class Visit>
  void for_parts(Tile<T> tile, Visit visit) const {
    Tile<T> part = tile;
    part.end = tile.begin;
    const auto visit_until = [&](const Sweeps<T>& sweeps, Index end) {
      part.begin = std::exchange(part.end, end);
      if (part.begin < end) visit(sweeps, part);
    };
    for (Index begin = tile.begin; begin < tile.end;) {
      const Index end = std::find(tile.mask + begin, tile.mask + tile.end, 0) - tile.mask;
      if (end - begin >= kLeastRows) {
        visit_until(*masked_, begin);
        visit_until(*unmasked_, end);
      }
      begin = end + 1;
    }
    visit_until(*masked_, tile.end);
  }

  const std::unique_ptr<Sweeps<T>> masked_, unmasked_;
};

}  // namespace jaxnorm
