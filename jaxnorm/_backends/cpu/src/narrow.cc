// Group norm of vectors whose groups are narrow. x is as for the row kernel, but a vector crosses
// the groups. Each step is one loop over a block of lines, which stays in the first-level cache.
#include <numeric>

#include "chunks.h"
#include "sweeps.h"

namespace jaxnorm {
namespace {

constexpr Index kValuesPerBlock = 1024;

// Replaces each run of `width` values by its sum, in place. The array has room beyond its end.
template <class T, class V = Vec<T>>
HOT_LOOPS void add_runs(T* p, Index runs, Index width) {
  for (; width % 2 == 0; width /= 2) {
    for (Index i = 0; i < runs * width; i += 2 * kLanes<T>) {
      write(p + i / 2, add_pairs(read<V>(p + i), read<V>(p + i + kLanes<T>)));
    }
  }
  for (Index r = 0; width > 1 && r < runs; ++r) {
    p[r] = std::accumulate(p + r * width + 1, p + (r + 1) * width, p[r * width]);
  }
}

template <class T>
struct Block {
  Index first, lines, groups, line;  // `first` counts lines
  const Unsigned<T>* group_of;       // each value of a line
  const T *scale, *bias;
  T *mean, *rstd, *u, *v;  // scratch. u and v hold terms, then their sums, then slope and offset

  // Calls body(at, the line's start in x and in the block, coefficients) for each vector.
  template <class Body>
  HOT_LOOPS void map(Body given) const {
    const Body body = given;
    const Block b = *this;
    for_vectors<T>(b.line, [&](auto at) {
      const Index group = b.group_of[at.i];
      const auto lanes = read<Vec<Unsigned<T>>>(b.group_of + at.i) - Unsigned<T>(group);
      Coefficients<T> k{};
      if (b.scale) k.scale = at.load(b.scale);
      if (b.bias) k.bias = at.load(b.bias);
      for (Index l = 0; l < b.lines; ++l) {
        const auto spread = [&](T* p) {
          return permute(read<Vec<T>>(p + l * b.groups + group), lanes);
        };
        k.mean = spread(b.mean), k.rstd = spread(b.rstd), k.slope = spread(b.u),
        k.offset = spread(b.v);
        body(at, (b.first + l) * b.line, l * b.line, k);
      }
    });
  }
};

template <class Sweeps, class T = typename Sweeps::T>
void run_typed(const Call& call, const Sweeps s) {
  const Index groups = call.sizes[2], width = call.sizes[3], line = groups * width;
  const Index together = ceil_div(kValuesPerBlock, line);
  const StoredMoments<T> stored = call.moments<T>(call.values / width);
  const Parameter<T> scale = call.parameter<T>("scale", call.sizes[0], line),
                     bias = call.parameter<T>("bias", call.sizes[0], line);
  const Chunks chunks = chunks_of_lines(call.sizes[0], call.sizes[1], line);
  const ParameterGrads<T> grads(call, chunks, line);
  const Index room = together * line + 2 * kLanes<T>;
  const Scratch<T> scratch(4 * call.threads.count, room);
  const Scratch<Unsigned<T>> group_of(1, line + kLanes<T>);
  for (Index g = 0; g < groups; ++g) std::fill_n(group_of[0] + g * width, width + kLanes<T>, g);

  const auto run_chunk = [&](Index chunk, Index worker) {
    T *const m = scratch[4 * worker], *const rstd = scratch[4 * worker + 1];
    T *const u = scratch[4 * worker + 2], *const v = scratch[4 * worker + 3];
    T *const dscale = grads.scale[chunk], *const dbias = grads.bias[chunk];
    const T share = T(1) / width;
    grads.clear(chunk, 0, line);
    for (Index first = chunks.begin(chunk); first < chunks.end(chunk); first += together) {
      const Index lines = std::min(together, chunks.end(chunk) - first),
                  problem = chunks.problem(chunk);
      const Block<T> block{first, lines, groups, line, group_of[0], scale[problem], bias[problem],
                           m,     rstd,  u,      v};
      const Index rows = lines * groups, row = first * groups;
      if (call.measures()) {  // about each group's first value, from which at most 5 bits can
                              // cancel
        for (Index r = 0; r < rows; ++r) m[r] = load_one(s.x + (row + r) * width);
        block.map([x = s.x, u, v](auto at, Index i, Index j, const auto& k) {
          const Vec<T> d = at.load(x + i) - k.mean;
          at.store(u + j, d), at.store(v + j, d * d);
        });
        add_runs(u, rows, width), add_runs(v, rows, width);
        for_vectors<T>(rows, [&](auto at) {
          const Moments<Vec<T>> moments(at.load(m), at.load(u), at.load(v), share);
          at.store(stored.mean + row, moments.mean), at.store(stored.var + row, moments.var);
        });
      }
      for_vectors<T>(rows, [&](auto at) {
        at.padded().store(m, at.load(stored.mean + row));
        at.padded().store(rstd, inverse_deviation(at.load(stored.var + row), call.norm.epsilon));
      });
      if (s.writes_y())
        block.map([s](auto at, Index i, Index, const auto& k) { s.write_y(at, i, k); });
      if (call.measures()) continue;
      block.map([s, u, v, dscale, dbias](auto at, Index i, Index j, const auto& k) {
        const auto [dz, h] = s.dz_and_h(at, i, k);
        at.store(u + j, dz * h * k.scale), at.store(v + j, dz * k.scale);
        if (USUALLY(dscale)) at.store(dscale, at.load(dscale) + dz * h);
        if (USUALLY(dbias)) at.store(dbias, at.load(dbias) + dz);
      });
      add_runs(u, rows, width), add_runs(v, rows, width);
      for (Index r = 0; r < rows; ++r) u[r] *= -share * rstd[r], v[r] *= -share * rstd[r];
      if (s.writes_dx())
        block.map([s](auto at, Index i, Index, const auto& k) { s.write_dx(at, i, k); });
    }
  };
  call.threads.run(
      {Phase(chunks.count(), run_chunk), call.measures() ? Phase() : grads.adding_up()});
}

}  // namespace

void run_narrow(const Call& call) {
  const Index line = call.sizes[2] * call.sizes[3];
  with_sweeps(call, 1, std::max(line, kValuesPerBlock), [&](auto s) { run_typed(call, s); });
}

}  // namespace jaxnorm
