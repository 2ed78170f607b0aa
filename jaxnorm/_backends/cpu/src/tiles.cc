// The channel kernel's sweeps over a tile, for each pair of dtypes and each nest.
#include "tiling.h"

namespace jaxnorm {

template <class Nest, class Sweeps, class T>
static void sweep_tile(Sweep sweep, const Nest& nest, const Sweeps& s, bool center, Tile<T> tile,
                       Table<T> table, Sums sums) {
  const auto write_y = [s](auto... place) { s.write_y(place...); };
  const auto dz_and_h = [s](auto... place) { return s.dz_and_h(place...); };
  const auto write_dx = [s](auto... place) { s.write_dx(place...); };
  if (sweep == Sweep::kMeasure) measure_tile(nest, tile, s.x, s.ahead, center, table[kMean], sums);
  if (sweep == Sweep::kWriteY) nest.template map<kBias + 1>(tile, table, write_y);
  if (sweep == Sweep::kSumGrads) nest.template reduce<kBias + 1>(tile, table, sums, dz_and_h);
  if (sweep == Sweep::kWriteDx) nest.template map<kCoefficients>(tile, table, write_dx);
}

template <class T>
TileSweeper<T> make_sweeper(const Call& call, const Tiling& t, const Scratch<T>& lines) {
  TileSweeper<T> sweeper;
  with_sweeps(call, t.common_run(), t.lookahead(), [&](auto sweeps) {
    using S = decltype(sweeps);
    if constexpr (std::is_same_v<typename S::T, T>) {
      sweeper = [&call, &t, &lines, sweeps](Sweep sweep, Tile<T> tile, Table<T> table, Sums sums,
                                            Index worker) {
        const Planes<T, S::kPairs> planes{t.channels * t.after, t.after};
        const Lanes<T, S::kPairs> lanes{planes.stride, t.after, t.fold, t.together, lines, worker};
        t.by_lanes ? sweep_tile(sweep, lanes, sweeps, call.norm.center, tile, table, sums)
                   : sweep_tile(sweep, planes, sweeps, call.norm.center, tile, table, sums);
      };
    }
  });
  return sweeper;
}

template TileSweeper<float> make_sweeper(const Call&, const Tiling&, const Scratch<float>&);
template TileSweeper<double> make_sweeper(const Call&, const Tiling&, const Scratch<double>&);

}  // namespace jaxnorm
