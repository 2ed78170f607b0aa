#include "sweeps.h"

#include "measure.h"
#include "valid_runs.h"

namespace jaxnorm {
namespace {

#ifdef JAXNORM_FEW_LOOPS
constexpr bool kActivationLoops = false;
#else
constexpr bool kActivationLoops = true;
#endif

template <Extras E>
using Constant = std::integral_constant<Extras, E>;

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
      if (op != Operation::kInputGrad) dz = call.optional_result<Out>("dskip", call.values);
      if (op != Operation::kSums) dx = call.optional_sink<In>("dx", tiling.common_run());
      plan_reuse(op, tiling);
    }
  }

  // If the first sweep stores dz exactly, the second need not read the skip or take an exponential.
  void plan_reuse(Operation op, const Tiling& tiling) {
    constexpr bool kFullWidth = std::is_same_v<In, Wide<In>> && std::is_same_v<In, Out>;
    if constexpr (E == Extras::kSilu && kFullWidth) {
      // dx can hold it meanwhile, unless a run's last vector overlaps the one before.
      if (!dz && op == Operation::kBackward && tiling.common_run() % kLanes<In> == 0) {
        dz = dx.data;
        dx.stores = Stores::kPlain;
      }
    }
    reuses_dz = dz && (E == Extras::kRelu || kFullWidth);
  }

  // The same arrays, with another's dz for dy.
  template <Extras Other>
  explicit Formulas(const Formulas<In, Out, Other>& other)
      : is_masked(false), ahead(other.ahead), x(other.x), dy(other.dz), dx(other.dx) {}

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
    at.prefetch(y + i, ahead);
    at.store(y + i, ending.forward(at, i, centred(at, i, k, valid) * k[kGain] + k[kBias]));
  }

  template <class Cursor, class Valid>
  Terms<V> dz_and_h(Cursor at, Index i, const V* k, Valid valid) const {
    at.prefetch(dy + i, ahead);
    const V d = centred(at, i, k, valid);
    return {ending.backward(at, i, d * k[kGain] + k[kBias], at.load(dy + i)), d * k[kRstd]};
  }

  template <class Cursor, class Valid>
  Terms<V> keep_dz_and_h(Cursor at, Index i, const V* k, Valid valid) const {
    const Terms<V> terms = dz_and_h(at, i, k, valid);
    if (E != Extras::kNone && dz) at.store(dz + i, terms.u);
    return terms;
  }

  template <class Cursor, class Valid>
  void write_dx(Cursor at, Index i, const V* k, Valid valid) const {
    const Terms<V> terms = dz_and_h(at, i, k, valid);
    at.prefetch(dx + i, ahead);
    V flow = terms.v * k[kSlope] + k[kOffset];
    if (has_mask()) flow = valid() != 0 ? flow : V{};
    V grad = terms.u * k[kGain] + flow;
    if (has_mask()) grad = Padding(at.load(x + i), valid()).clean(grad);
    at.store(dx + i, grad);
  }

  Ending<E, Out> ending;
  bool is_masked;
  Index ahead;
  const In* x;
  const Out* dy = nullptr;
  Out* dz = nullptr;  // where the first sweep stores it, if anywhere: usually dskip
  bool reuses_dz = false;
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
  // The other loops are long enough as they are.
  static constexpr int kTogether = E <= Extras::kRelu ? kLinesTogether : E == Extras::kSilu ? 2 : 1;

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
    const auto terms = [f = formulas_](auto... place) { return f.keep_dz_and_h(place...); };
    with_walker<kTogether>(
        worker, [&](auto walker) { walker.template reduce<kRstd + 1>(tile, table, sums, terms); });
  }

  void write_dx(Tile<T> tile, Table<T> table, Index worker) const override {
    if constexpr (E == Extras::kRelu || E == Extras::kSilu) {
      if (formulas_.reuses_dz) {
        const Formulas<In, Out, Extras::kNone> plain(formulas_);
        return with_walker<kLinesTogether>(
            worker, [&](auto walker) { map_dx(walker, tile, table, plain); });
      }
    }
    with_walker<kTogether>(worker, [&](auto walker) { map_dx(walker, tile, table, formulas_); });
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

template <class T>
std::unique_ptr<Sweeps<T>> make_typed(Extras extras, const Call& call, const Tiling& tiling,
                                      const Scratch<T>& lines) {
  std::unique_ptr<Sweeps<T>> sweeps;
  const bool has_own_loops =
      extras == Extras::kNone || (extras != Extras::kAny && kActivationLoops);
  call.with_types(tiling.common_run() % kPair == 0 && has_own_loops, [&](auto x, auto y) {
    using In = decltype(x);
    using Out = decltype(y);
    const auto make = [&](auto kind) {
      if constexpr (std::is_same_v<Wide<In>, T>) {
        sweeps = std::make_unique<TypedSweeps<In, Out, decltype(kind)::value>>(call, tiling, lines);
      }
    };
    if (extras == Extras::kNone) return make(Constant<Extras::kNone>{});
    // Only the usual dtypes repay the time that more loops take to compile.
    constexpr bool kUsual =
        kIsPaired<In> || (std::is_same_v<In, float> && std::is_same_v<Out, float>);
    if constexpr (kUsual && kActivationLoops) {
      if (extras == Extras::kRelu) return make(Constant<Extras::kRelu>{});
      if (extras == Extras::kSilu) return make(Constant<Extras::kSilu>{});
    }
    if constexpr (!kIsPaired<In>) make(Constant<Extras::kAny>{});
  });
  return sweeps;
}

}  // namespace

template <class T>
std::unique_ptr<Sweeps<T>> make_sweeps(const Call& call, const Tiling& tiling,
                                       const Scratch<T>& lines) {
  auto sweeps = make_typed(extras_of(call), call, tiling, lines);
  if (!tiling.is_masked || !tiling.by_lanes) return sweeps;
  return std::make_unique<ValidRunSweeps<T>>(
      std::move(sweeps), make_typed(extras_but_mask(call), call, tiling, lines));
}

template std::unique_ptr<Sweeps<float>> make_sweeps(const Call&, const Tiling&,
                                                    const Scratch<float>&);
template std::unique_ptr<Sweeps<double>> make_sweeps(const Call&, const Tiling&,
                                                     const Scratch<double>&);

}  // namespace jaxnorm
