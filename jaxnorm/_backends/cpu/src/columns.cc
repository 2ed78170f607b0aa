// Layer and RMS norm with channels first: x is (problems, outer, width, inner), and every column
// of `width` values has its own statistics. An item of work is a strip of adjacent columns.
#include "chunks.h"
#include "tiles.h"

namespace jaxnorm {
namespace {

template <class In, class Out>
struct Columns {
  using T = Wide<In>;
  using V = Vec<T>;

  explicit Columns(const Call& call)
      : call(call),
        options(call),
        problems(call.sizes[0]),
        width(call.sizes[2]),
        inner(call.sizes[3]),
        columns(problems * call.sizes[1] * inner),
        strip(std::min(inner, round_up(ceil_div(inner, ceil_div(inner, 1024)), 32))),
        strips(ceil_div(inner, strip)),
        chunks(call, call.sizes[1] * strips, width * strip, strip),
        workers(call.threads.workers(chunks.count())),
        lines(workers * LaneWalker<T>::kScratchArrays, strip),
        tables(workers * kTables, strip),
        sums(workers * 2, strip),
        x(call.data<const In>("x", columns * width)),
        scale(call.parameter<T>("scale", problems, width)) {}

  void forward() const {
    const auto bias = call.parameter<T>("bias", problems, width);
    const auto y = call.sink<Out>("y", inner);
    T *const mean = call.data<T>("mean", columns), *const var = call.data<T>("var", columns);
    call.threads.run(chunks.count(), [&](Index chunk, Index worker) {
      const Index problem = chunks.problem(chunk);
      for_strips(chunk, [&](Tile tile, Index column) {
        double *const means = sums[2 * worker], *const vars = sums[2 * worker + 1];
        T* const rstd = tables[worker * kTables];
        measure_tile(walker(worker), tile, x, 4 * inner, options.center, rstd, means, vars);
        std::copy_n(means, tile.channels, mean + column);
        std::copy_n(vars, tile.channels, var + column);
        for (Index i = 0; i < tile.channels; ++i) rstd[i] = options.inverse_deviation(T(vars[i]));
        apply(tile, mean + column, rstd, scale[problem], bias[problem], y);
      });
    });
  }

  HOT_LOOPS void apply(Tile tile, const T* mean, const T* rstd, const T* scale, const T* bias,
                       Sink<Out> y) const {
    for (Index row = 0; row < width; ++row) {
      const In* const in = x + tile.offset + row * inner;
      const Sink<Out> out = y + (tile.offset + row * inner);
      const T gamma = scale[row], beta = bias[row];
      for_vectors<T, 2>(tile.channels, [&](auto at) {
        at.store(out, (at.load(in) - at.load(mean)) * at.load(rstd) * gamma + beta);
      });
    }
  }

  void backward() const {
    const Out* const dy = call.data<const Out>("dy", columns * width);
    const T* const mean = call.data<const T>("mean", columns);
    const T* const var = call.data<const T>("var", columns);
    const auto dx = call.sink<In>("dx", inner);
    sum_parameter_grads<T>(
        call, chunks, width, [&](Index chunk, Index worker, T* dscale, T* dbias) {
          const T* const gamma = scale[chunks.problem(chunk)];
          T *const rstd = tables[worker * kTables], *const slope = tables[worker * kTables + 1];
          T* const offset = tables[worker * kTables + 2];
          double *const sum_g = sums[2 * worker], *const sum_gh = sums[2 * worker + 1];
          for_strips(chunk, [&](Tile tile, Index column) {
            const Index n = tile.channels;
            for (Index i = 0; i < n; ++i) rstd[i] = options.inverse_deviation(var[column + i]);
            std::fill_n(sum_g, n, 0);
            std::fill_n(sum_gh, n, 0);
            for (tile.begin = 0; tile.begin < width; tile.begin += kTermsPerSum) {
              tile.end = std::min(width, tile.begin + kTermsPerSum);
              gather(tile, dy, mean + column, rstd, gamma, slope, offset, dscale, dbias);
              for (Index i = 0; i < n; ++i) sum_g[i] += slope[i];
              for (Index i = 0; i < n; ++i) sum_gh[i] += offset[i];
            }
            for (Index i = 0; i < n; ++i) {
              const Backflow<T> flow(rstd[i], sum_g[i] * (1.0 / width), sum_gh[i] * (1.0 / width),
                                     options.center);
              slope[i] = flow.slope;
              offset[i] = flow.offset;
            }
            input_grad(tile, dy, mean + column, rstd, gamma, slope, offset, dx);
          });
        });
  }

  // Sums g and g * h down the tile's columns, and the parameters' gradients along its rows.
  HOT_LOOPS void gather(Tile tile, const Out* dy, const T* mean, const T* rstd, const T* scale,
                        T* sum_g, T* sum_gh, T* dscale, T* dbias) const {
    const Index ahead = 2 * inner;
    std::fill_n(sum_g, tile.channels, 0);
    std::fill_n(sum_gh, tile.channels, 0);
    for (Index row = tile.begin; row < tile.end; ++row) {
      const In* const in = x + tile.offset + row * inner;
      const Out* const grad = dy + tile.offset + row * inner;
      const T gamma = scale[row];
      const auto totals = sum_vectors<T, 2, 2>(tile.channels, [&](auto at, V* totals) {
        at.prefetch(in, ahead);
        at.prefetch(grad, ahead);
        const V dz = at.fresh(at.load(grad));
        const V dzh = at.fresh(dz * (at.load(in) - at.load(mean)) * at.load(rstd));
        at.store(sum_g, at.load(sum_g) + dz * gamma);
        at.store(sum_gh, at.load(sum_gh) + dzh * gamma);
        totals[0] += dzh;
        totals[1] += dz;
      });
      dscale[row] += totals[0];
      dbias[row] += totals[1];
    }
  }

  HOT_LOOPS void input_grad(Tile tile, const Out* dy, const T* mean, const T* rstd, const T* scale,
                            const T* slope, const T* offset, Sink<In> dx) const {
    for (Index row = 0; row < width; ++row) {
      const Index start = tile.offset + row * inner;
      const In* const in = x + start;
      const T gamma = scale[row];
      for_vectors<T, 2>(tile.channels, [&](auto at) {
        const V flow = (at.load(in) - at.load(mean)) * at.load(slope) + at.load(offset);
        at.store(dx + start, at.load(dy + start) * gamma * at.load(rstd) + flow);
      });
    }
  }

  // Calls visit(tile, its first column). The tile's "channels" are columns.
  template <class Visit>
  void for_strips(Index chunk, Visit visit) const {
    for (Index item = chunks.begin(chunk); item < chunks.end(chunk); ++item) {
      const Index slab = item / strips, first = item % strips * strip;
      visit(Tile{slab * width * inner + first, std::min(strip, inner - first), 0, width},
            slab * inner + first);
    }
  }

  LaneWalker<T> walker(Index worker) const { return {inner, 1, 1, lines, worker}; }

  static constexpr Index kTables = 3;
  const Call& call;
  const NormOptions options;
  const Index problems, width, inner, columns, strip, strips;
  const Chunks chunks;
  const Index workers;
  const Scratch<T> lines, tables;
  const Scratch<double> sums;
  const In* const x;
  const Parameter<T> scale;
};

}  // namespace

void run_columns(const Call& call) {
  call.with_types([&](auto x, auto y) {
    const Columns<decltype(x), decltype(y)> columns(call);
    call.has("dy") ? columns.backward() : columns.forward();
  });
}

}  // namespace jaxnorm
