#include "tiles.h"

namespace jaxnorm {
namespace {

template <class Sweeps, class T = typename Sweeps::T>
class Typed final : public TileSweeps<T> {
 public:
  Typed(const Call& call, Sweeps sweeps, const Tiling& tiling, const Scratch<T>& lines)
      : sweeps_(sweeps), tiling_(tiling), lines_(lines), center_(call.norm.center) {}

  double measure(Tile<T> tile, Table<T> table, Sums moments, Index worker) const override {
    return with_nest(worker, [&](auto nest) {
      return measure_tile(nest, tile, sweeps_.x, sweeps_.ahead, center_, table[kMean], moments);
    });
  }

  void write_y(Tile<T> tile, Table<T> table, Index worker) const override {
    const auto body = [s = sweeps_](auto... place) { s.write_y(place...); };
    with_nest(worker, [&](auto nest) { nest.template map<kBias + 1>(tile, table, body); });
  }

  void sum_grads(Tile<T> tile, Table<T> table, Sums sums, Index worker) const override {
    const auto body = [s = sweeps_](auto... place) { return s.dz_and_h(place...); };
    with_nest(worker, [&](auto nest) { nest.template reduce<kBias + 1>(tile, table, sums, body); });
  }

  void write_dx(Tile<T> tile, Table<T> table, Index worker) const override {
    const auto body = [s = sweeps_](auto... place) { s.write_dx(place...); };
    with_nest(worker, [&](auto nest) { nest.template map<kCoefficients>(tile, table, body); });
  }

 private:
  template <class Body>
  auto with_nest(Index worker, Body body) const {
    const Index stride = tiling_.channels * tiling_.after;
    if (!tiling_.by_lanes) return body(Planes<T, Sweeps::kPairs>{stride, tiling_.after});
    return body(Lanes<T, Sweeps::kPairs>{stride, tiling_.after, tiling_.fold, tiling_.together,
                                         lines_, worker});
  }

  const Sweeps sweeps_;
  const Tiling& tiling_;
  const Scratch<T>& lines_;
  const bool center_;
};

}  // namespace

template <class T>
std::unique_ptr<TileSweeps<T>> make_tile_sweeps(const Call& call, const Tiling& tiling,
                                                const Scratch<T>& lines) {
  std::unique_ptr<TileSweeps<T>> made;
  with_sweeps(call, tiling.common_run(), tiling.lookahead(), [&](auto sweeps) {
    if constexpr (std::is_same_v<typename decltype(sweeps)::T, T>) {
      made = std::make_unique<Typed<decltype(sweeps)>>(call, sweeps, tiling, lines);
    }
  });
  return made;
}

template std::unique_ptr<TileSweeps<float>> make_tile_sweeps(const Call&, const Tiling&,
                                                             const Scratch<float>&);
template std::unique_ptr<TileSweeps<double>> make_tile_sweeps(const Call&, const Tiling&,
                                                              const Scratch<double>&);

}  // namespace jaxnorm
