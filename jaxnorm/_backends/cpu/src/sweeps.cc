#include "sweeps.h"

#include "measure.h"

namespace jaxnorm {
namespace {

// The arrays, and the formulas for one vector of them. Loops take a copy, which no store can alias.
template <class In, class Out, Extras E>
struct Formulas {
  using V = Vec<Wide<In>>;

  Formulas(const Call& call, const Tiling& tiling)
      : ending(call),
        is_masked(tiling.is_masked),
        ahead(tiling.lookahead()),
        x(call.input<In>("x", call.values)) {
    const Operation op = call.operation;
    if (op == Operation::kForward || op == Operation::kApply) {
      y = call.sink<Out>("y", tiling.common_run());
    } else if (op != Operation::kMoments) {
      dy = call.input<Out>("dy", call.values);
      if (op != Operation::kInputGrad) dskip = call.optional_result<Out>("dskip", call.values);
      if (op != Operation::kSums) dx = call.optional_sink<In>("dx", tiling.common_run());
    }
  }

  // The same arrays, with another's dskip for dy.
  template <Extras Other>
  explicit Formulas(const Formulas<In, Out, Other>& other)
      : is_masked(false), ahead(other.ahead), x(other.x), dy(other.dskip), dx(other.dx) {}

  bool has_mask() const { return E == Extras::kAny && is_masked; }

  // x - mean.
  template <class Cursor, class Valid>
  V centred(Cursor at, Index i, const V* k, Valid valid) const {
    at.prefetch(x + i, ahead);
    const V value = at.load(x + i);
    return (has_mask() ? Padding(value, valid()).clean(value) : value) - k[kMean];
  }

  template <class Cursor, class Valid>
  void write_y(Cursor at, Index i, const V* k, Valid valid) const {
    at.store(y + i, ending.forward(at, i, centred(at, i, k, valid) * k[kGain] + k[kBias]));
  }

  template <class Cursor, class Valid>
  Terms<V> dz_and_h(Cursor at, Index i, const V* k, Valid valid) const {
    at.prefetch(dy + i, ahead);
    const V d = centred(at, i, k, valid);
    return {ending.backward(at, i, d * k[kGain] + k[kBias], at.load(dy + i)), d * k[kRstd]};
  }

  template <class Cursor, class Valid>
  void write_dx(Cursor at, Index i, const V* k, Valid valid) const {
    const auto [dz, h] = dz_and_h(at, i, k, valid);
    V flow = h * k[kSlope] + k[kOffset];
    if (has_mask()) flow = valid() != 0 ? flow : V{};
    V grad = dz * k[kGain] + flow;
    if (has_mask()) grad = Padding(at.load(x + i), valid()).clean(grad);
    at.store(dx + i, grad);
  }

  Ending<E, Out> ending;
  bool is_masked;
  Index ahead;
  const In* x;
  const Out* dy = nullptr;
  Out* dskip = nullptr;
  Sink<Out> y{};
  Sink<In> dx{};
};

template <class Walker, class T, class Formulas>
void map_dx(const Walker& walker, Tile<T> tile, Table<T> table, const Formulas& f) {
  walker.template map<kCoefficients>(tile, table, [f](auto... place) { f.write_dx(place...); });
}

template <class In, class Out, Extras E>
class TypedSweeps final : public Sweeps<Wide<In>> {
  using T = Wide<In>;
  // Loops that ask about their extras as they run are long enough as they are.
  static constexpr int kTogether = E == Extras::kAny ? 1 : kLinesTogether;

 public:
  TypedSweeps(const Call& call, const Tiling& tiling, const Scratch<T>& lines)
      : formulas_(call, tiling), tiling_(tiling), lines_(lines), center_(call.norm.center) {}

  double measure(Tile<T> tile, Table<T> table, Sums moments, Index worker) const override {
    return with_walker<kLinesTogether>(worker, [&](auto walker) {
      const auto [x, ahead] = std::pair(formulas_.x, formulas_.ahead);
      if constexpr (!kIsPaired<In>) {
        if (tile.mask)
          return measure_tile<true>(walker, tile, x, ahead, center_, table[kMean], moments);
      }
      return measure_tile<false>(walker, tile, x, ahead, center_, table[kMean], moments);
    });
  }

  void write_y(Tile<T> tile, Table<T> table, Index worker) const override {
    with_walker<kTogether>(worker, [&](auto walker) {
      walker.template map<kBias + 1>(tile, table,
                                     [f = formulas_](auto... place) { f.write_y(place...); });
    });
  }

  void sum_grads(Tile<T> tile, Table<T> table, Sums sums, Index worker) const override {
    with_walker<kTogether>(worker, [&](auto walker) {
      walker.template reduce<kRstd + 1>(tile, table, sums,
                                        [f = formulas_](auto at, Index i, auto* k, auto valid) {
                                          const auto terms = f.dz_and_h(at, i, k, valid);
                                          if (E != Extras::kNone && f.dskip)
                                            at.store(f.dskip + i, terms.u);
                                          return terms;
                                        });
    });
  }

  void write_dx(Tile<T> tile, Table<T> table, Index worker) const override {
    with_walker<kTogether>(worker, [&](auto walker) {
      if constexpr (E == Extras::kRelu) {
        // After a ReLU dskip is exactly dz, so one array is read in place of two.
        if (formulas_.dskip)
          return map_dx(walker, tile, table, Formulas<In, Out, Extras::kNone>(formulas_));
      }
      map_dx(walker, tile, table, formulas_);
    });
  }

 private:
  template <int Together, class Body>
  auto with_walker(Index worker, Body body) const {
    const Index stride = tiling_.channels * tiling_.after;
    if (!tiling_.by_lanes) return body(PlaneWalker<In>{stride, tiling_.after});
    return body(LaneWalker<In, Together>{stride, tiling_.after, tiling_.fold, lines_, worker});
  }

  const Formulas<In, Out, E> formulas_;
  const Tiling& tiling_;
  const Scratch<T>& lines_;
  const bool center_;
};

}  // namespace

template <class T>
std::unique_ptr<Sweeps<T>> make_sweeps(const Call& call, const Tiling& tiling,
                                       const Scratch<T>& lines) {
  std::unique_ptr<Sweeps<T>> sweeps;
  const Extras extras = extras_of(call);
  call.with_types(tiling.common_run() % kPair == 0 && !tiling.is_masked, [&](auto x, auto y) {
    using In = decltype(x);
    using Out = decltype(y);
    if constexpr (std::is_same_v<Wide<In>, T>) {
      // Only the usual dtypes repay the time that a third set of loops takes to compile.
      constexpr bool kUsual =
          kIsPaired<In> || (std::is_same_v<In, float> && std::is_same_v<Out, float>);
      constexpr Extras kForRelu = kUsual ? Extras::kRelu : Extras::kAny;
      if (extras == Extras::kNone) {
        sweeps = std::make_unique<TypedSweeps<In, Out, Extras::kNone>>(call, tiling, lines);
      } else if (extras == Extras::kRelu) {
        sweeps = std::make_unique<TypedSweeps<In, Out, kForRelu>>(call, tiling, lines);
      } else {
        sweeps = std::make_unique<TypedSweeps<In, Out, Extras::kAny>>(call, tiling, lines);
      }
    }
  });
  return sweeps;
}

template std::unique_ptr<Sweeps<float>> make_sweeps(const Call&, const Tiling&,
                                                    const Scratch<float>&);
template std::unique_ptr<Sweeps<double>> make_sweeps(const Call&, const Tiling&,
                                                     const Scratch<double>&);

}  // namespace jaxnorm
