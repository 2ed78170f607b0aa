// Layer and RMS norm with channels first: x is (problems, outer, width, inner), and every column
// of `width` values has its own statistics. An item of work is a strip of adjacent columns.
#include "chunks.h"
#include "measure.h"

namespace jaxnorm {
namespace {

// A strip's statistics and sums stay in the first-level cache. Strips start on cache lines.
constexpr Index kLongestStrip = 1024, kStripAlignment = 32;
constexpr Index kMostChunks = 256;

// The arrays, and the sweeps over a strip. Those take a copy, which no store can alias.
template <class In, class Out, Extras E>
struct Strip {
  using T = Wide<In>;
  using V = Vec<T>;
  static constexpr int kUnroll = E == Extras::kNone ? 2 : 1;

  Index offset, columns, width, inner;
  Ending<E, Out> ending;
  const In* x;
  const Out* dy;
  const T *scale, *bias;
  const T *mean, *rstd, *mask;  // for each of this strip's columns

  bool has_mask() const { return E == Extras::kAny && mask; }

  template <class Cursor>
  V h(Cursor at, Index start) const {
    V value = at.load(x + start);
    if (has_mask()) value = Padding(value, at.load(mask)).clean(value);
    return (value - at.load(mean)) * at.load(rstd);
  }

  HOT_LOOPS static void write_y(const Strip s, Sink<Out> y) {
    for (Index row = 0; row < s.width; ++row) {
      const Index start = s.offset + row * s.inner;
      const T scale = s.scale[row], bias = s.bias[row];
      for_vectors<T, kUnroll>(s.columns, [&](auto at) {
        at.store(y + start, s.ending.forward(at, start, s.h(at, start) * scale + bias));
      });
    }
  }

  // Sums g and g * h down the columns, and the parameters' gradients along the rows.
  HOT_LOOPS static void sum_grads(const Strip s, Index begin, Index end, T* sum_g, T* sum_gh,
                                  T* dscale, T* dbias, Out* dskip) {
    std::fill_n(sum_g, s.columns, 0);
    std::fill_n(sum_gh, s.columns, 0);
    for (Index row = begin; row < end; ++row) {
      const Index start = s.offset + row * s.inner;
      const T scale = s.scale[row], bias = s.bias[row];
      const auto totals = sum_vectors<T, 2, kUnroll>(s.columns, [&](auto at, V* totals) {
        at.prefetch(s.x + start, 2 * s.inner);
        at.prefetch(s.dy + start, 2 * s.inner);
        const V h = s.h(at, start);
        const V whole = s.ending.backward(at, start, h * scale + bias, at.load(s.dy + start));
        if (E == Extras::kAny && dskip) at.store(dskip + start, whole);
        const V dz = at.fresh(whole), dzh = at.fresh(whole * h);
        at.store(sum_g, at.load(sum_g) + dz * scale);
        at.store(sum_gh, at.load(sum_gh) + dzh * scale);
        totals[0] += dzh;
        totals[1] += dz;
      });
      if (dscale) dscale[row] += add_lanes(totals[0]);
      if (dbias) dbias[row] += add_lanes(totals[1]);
    }
  }

  HOT_LOOPS static void write_dx(const Strip s, const T* mean_g, const T* mean_gh, Sink<In> dx) {
    for (Index row = 0; row < s.width; ++row) {
      const Index start = s.offset + row * s.inner;
      const T scale = s.scale[row], bias = s.bias[row];
      for_vectors<T, kUnroll>(s.columns, [&](auto at) {
        const V h = s.h(at, start);
        const V dz = s.ending.backward(at, start, h * scale + bias, at.load(s.dy + start));
        V grad = (dz * scale - (h * at.load(mean_gh) + at.load(mean_g))) * at.load(s.rstd);
        if (s.has_mask()) grad = Padding(at.load(s.x + start), at.load(s.mask)).clean(grad);
        at.store(dx + start, grad);
      });
    }
  }
};

template <class In, class Out, Extras E>
class Columns {
  using T = Wide<In>;
  using Strip = jaxnorm::Strip<In, Out, E>;
  enum Table { kColumnRstd, kMeanG, kMeanGh, kTables };

 public:
  explicit Columns(const Call& call)
      : call_(call),
        width_(call.sizes[2]),
        inner_(call.sizes[3]),
        columns_(call.values / width_),
        strip_(std::min(
            inner_, round_up(ceil_div(inner_, ceil_div(inner_, kLongestStrip)), kStripAlignment))),
        strips_(ceil_div(inner_, strip_)),
        chunks_(call.sizes[0], call.sizes[1] * strips_,
                std::max({ceil_div(kValuesPerPartial, strip_),
                          ceil_div(kValuesPerTask, width_ * strip_),
                          call.sizes[1] * strips_ / kMostChunks})),
        lines_(call.threads.count * kLaneArrays, strip_),
        tables_(call.threads.count * kTables, strip_),
        sums_(call.threads.count * 2, strip_),
        ending_(call),
        x_(call.input<In>("x", call.values)),
        mask_(call.optional_input<T>("mask", columns_)),
        scale_(call.parameter<T>("scale", call.sizes[0], width_)),
        bias_(call.parameter<T>("bias", call.sizes[0], width_)) {}

  void run() const { call_.operation == Operation::kForward ? forward() : backward(); }

 private:
  void forward() const {
    const auto y = call_.sink<Out>("y", inner_);
    T *const mean = call_.result<T>("mean", columns_), *const var =
                                                           call_.result<T>("var", columns_);
    call_.threads.run(chunks_.count(), [&](Index chunk, Index worker) {
      for_strips(chunk, worker, nullptr, mean, [&](const Strip& strip, Index first) {
        const Sums moments{sums_[2 * worker], sums_[2 * worker + 1]};
        const Tile<T> tile{strip.offset, strip.columns, 0, width_,
                           nullptr};  // its channels are columns
        measure_tile<false>(LaneWalker<In>{inner_, 1, 1, lines_, worker}, tile, x_,
                            kLinesTogether * inner_, call_.norm.center, table(worker, kColumnRstd),
                            moments);
        for (Index i = 0; i < strip.columns; ++i) {
          mean[first + i] = is_padding(first + i) ? 0 : moments.first[i];
          var[first + i] = is_padding(first + i) ? 1 : moments.second[i];
        }
        set_rstd(worker, var + first, strip.columns);
        Strip::write_y(strip, y);
      });
    });
  }

  void backward() const {
    const Out* const dy = call_.input<Out>("dy", call_.values);
    const T *const mean = call_.input<T>("mean", columns_), *const var =
                                                                call_.input<T>("var", columns_);
    const auto dx = call_.optional_sink<In>("dx", inner_);
    Out* const dskip = call_.optional_result<Out>("dskip", call_.values);
    const ParameterGrads<T> grads(call_, chunks_, width_);
    const auto run_chunk = [&](Index chunk, Index worker) {
      T *const g = table(worker, kMeanG), *const gh = table(worker, kMeanGh);
      double *const sum_g = sums_[2 * worker], *const sum_gh = sums_[2 * worker + 1];
      grads.clear(chunk, 0, width_);
      for_strips(chunk, worker, dy, mean, [&](const Strip& strip, Index first) {
        const Index n = strip.columns;
        set_rstd(worker, var + first, n);
        std::fill_n(sum_g, n, 0);
        std::fill_n(sum_gh, n, 0);
        for (Index row = 0; row < width_; row += kTermsPerSum) {
          Strip::sum_grads(strip, row, std::min(width_, row + kTermsPerSum), g, gh,
                           grads.scale[chunk], grads.bias[chunk], dskip);
          for (Index i = 0; i < n; ++i) sum_g[i] += g[i];
          for (Index i = 0; i < n; ++i) sum_gh[i] += gh[i];
        }
        for (Index i = 0; i < n; ++i) {
          g[i] = is_padding(first + i) || !call_.norm.center ? 0 : sum_g[i] * (1.0 / width_);
          gh[i] = is_padding(first + i) ? 0 : sum_gh[i] * (1.0 / width_);
        }
        if (dx.data) Strip::write_dx(strip, g, gh, dx);
      });
    };
    call_.threads.run({Phase(chunks_.count(), run_chunk), grads.adding_up()});
  }

  // Calls visit(strip, the number of its first column).
  template <class Visit>
  void for_strips(Index chunk, Index worker, const Out* dy, const T* mean, Visit visit) const {
    const Index problem = chunks_.problem(chunk);
    for (Index item = chunks_.begin(chunk); item < chunks_.end(chunk); ++item) {
      const Index slab = item / strips_, start = item % strips_ * strip_,
                  first = slab * inner_ + start;
      visit(Strip{slab * width_ * inner_ + start, std::min(strip_, inner_ - start), width_, inner_,
                  ending_, x_, dy, scale_[problem], bias_[problem], mean + first,
                  table(worker, kColumnRstd), mask_ ? mask_ + first : nullptr},
            first);
    }
  }

  void set_rstd(Index worker, const T* var, Index n) const {
    T* const rstd = table(worker, kColumnRstd);
    const double epsilon = call_.norm.epsilon;
    for_vectors<T>(n, [&](auto at) { at.store(rstd, inverse_deviation(at.load(var), epsilon)); });
  }

  bool is_padding(Index column) const { return E == Extras::kAny && mask_ && mask_[column] == 0; }
  T* table(Index worker, Table which) const { return tables_[worker * kTables + which]; }

  const Call& call_;
  const Index width_, inner_, columns_, strip_, strips_;
  const Chunks chunks_;
  const Scratch<T> lines_, tables_;
  const Scratch<double> sums_;
  const Ending<E, Out> ending_;
  const In* const x_;
  const T* const mask_;  // 1 or 0 for each column
  const Parameter<T> scale_, bias_;
};

}  // namespace

void run_columns(const Call& call) {
  call.require_operation({Operation::kForward, Operation::kBackward});
  call.with_types([&](auto x, auto y) {
    extras_of(call) == Extras::kNone ? Columns<decltype(x), decltype(y), Extras::kNone>(call).run()
                                     : Columns<decltype(x), decltype(y), Extras::kAny>(call).run();
  });
}

}  // namespace jaxnorm
