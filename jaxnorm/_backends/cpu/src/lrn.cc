// Local response norm: x is (outer, channels, inner). With u = k + alpha * (window sum of x^2):
//   y = x u^-beta
//   dx = dy u^-beta - 2 alpha beta x (mirrored window sum of dy x u^(-beta - 1))
//
// Lines of x flow through a pipeline of short loops, which hand on their results in rings of
// lines that stay in the cache. With channels last, a line is one position's channels and a window
// runs along it. With channels first, it is a strip of one channel and a window runs across lines.
// Each window is summed afresh: a sliding sum loses everything after one large value.
#include "call.h"
#include "elementary.h"
#include "loops.h"

namespace jaxnorm {
namespace {

// `lines` lines of n values, the first at `offset` in x.
struct Block {
  Index offset, lines, n;
};

struct Geometry {
  Geometry(const Call& call, Index lanes)
      : outer(call.sizes[0]),
        channels(call.sizes[1]),
        inner(call.sizes[2]),
        before(checked_reach(call.options.at(0))),
        after(checked_reach(call.options.at(1))),
        last(inner == 1),
        line(last ? channels
                  : std::min(inner, round_up(ceil_div(inner, ceil_div(inner, 1024)), 16))),
        stride(last ? channels : inner),
        lines(last ? ceil_div(1 << 15, line) : channels),
        blocks(last ? ceil_div(outer, lines) : outer * ceil_div(inner, line)),
        margin(last ? round_up(std::max(before, after), lanes) : 0),
        pitch(round_up(line, lanes) + margin),
        lag(last ? 1 : std::max(before, after)) {  // with channels last, to let the stores settle
    while (ring <= 2 * lag) ring *= 2;
  }

  Index checked_reach(double reach) const {
    require(reach >= 0 && reach < channels, "the window", "does not fit the channels");
    return reach;
  }

  Block block(Index i) const {
    if (last) return {i * lines * channels, std::min(lines, outer - i * lines), line};
    const Index strips = ceil_div(inner, line), first = i % strips * line;
    return {i / strips * channels * inner + first, lines, std::min(line, inner - first)};
  }

  // Beyond the channels a window finds zeros: the margins, or a spare line after the ring.
  Index ring_length() const { return margin + (ring + 1) * pitch; }
  Index place(Index i) const { return margin + (i & (ring - 1)) * pitch; }

  template <bool Last>
  Index neighbour(Index i, Index distance) const {
    if (Last) return place(i) + distance;
    return i + distance >= 0 && i + distance < channels ? place(i + distance) : ring * pitch;
  }

  Index outer, channels, inner, before, after;
  bool last;
  Index line, stride, lines, blocks;  // in x
  Index margin, pitch, lag, ring = 1;
};

template <class Stored, bool Last>
struct Pipeline {
  using T = Wide<Stored>;
  using V = Vec<T>;
  static constexpr int kRings = 3;

  Pipeline(const Call& call, const Geometry& geometry)
      : g(geometry),
        k(call.options.at(2)),
        alpha(call.options.at(3)),
        beta(call.options.at(4)),
        x(call.data<const Stored>("x", call.get("x").size)),
        dy(call.optional<const Stored>("dy", call.get("x").size)),
        result(call.sink<Stored>(dy ? "dx" : "y", g.stride)) {}

  void run(const Threads& threads) const {
    const Index per_task = ceil_div(1 << 15, g.lines * g.line),
                tasks = ceil_div(g.blocks, per_task);
    const Scratch<T> scratch(threads.workers(tasks), kRings * g.ring_length());
    std::fill(scratch[0], scratch[threads.workers(tasks)], 0);
    threads.run(tasks, [&](Index task, Index worker) {
      for (Index i = task * per_task; i < std::min(g.blocks, (task + 1) * per_task); ++i) {
        beta == T(0.75) ? run_block<true>(*this, g.block(i), scratch[worker])
                        : run_block<false>(*this, g.block(i), scratch[worker]);
      }
    });
  }

  // Takes a copy of the pipeline, which no store can alias, so that it stays in registers.
  template <bool ThreeQuarters>
  HOT_LOOPS static void run_block(const Pipeline self, Block block, T* rings) {
    const Geometry& g = self.g;
    T *const squares = rings, *const shares = squares + g.ring_length();
    T* const direct = shares + g.ring_length();
    // Each stage keeps far enough behind the last that its window has been written.
    for (Index lead = 0; lead < block.lines + 2 * g.lag; ++lead) {
      const auto stage = [&](Index number, auto work) {
        const Index i = lead - number * g.lag;
        if (i >= 0 && i < block.lines) work(i, block.offset + i * g.stride);
      };
      stage(0, [&](Index i, Index offset) { self.square(offset, block.n, squares + g.place(i)); });
      if (!self.dy) {
        stage(1, [&](Index i, Index offset) {
          self.template respond<ThreeQuarters>(squares, i, block.n, [&](auto at, Power<V> power) {
            at.store(self.result + offset, at.load(self.x + offset) * power.value);
          });
        });
        continue;
      }
      stage(1, [&](Index i, Index offset) {
        self.template respond<ThreeQuarters>(squares, i, block.n, [&](auto at, Power<V> power) {
          const V grad = at.load(self.dy + offset), value = at.load(self.x + offset);
          at.prefetch(self.dy + offset, self.lookahead());
          at.store(direct + g.place(i), grad * power.value);
          at.store(shares + g.place(i), value * power.over_u * grad);
        });
      });
      stage(2, [&](Index i, Index offset) {
        const T weight = 2 * self.alpha * self.beta;
        self.windows(shares, i, g.after, block.n, [&](auto at, V sum) {
          const V own = at.load(direct + g.place(i));
          at.store(self.result + offset, own - weight * at.load(self.x + offset) * sum);
        });
      });
    }
  }

  Index lookahead() const { return Last ? 1024 : 2 * g.stride; }

  void square(Index offset, Index n, T* squares) const {
    for_vectors<Stored, 4>(n, [&](auto at) {
      const V value = at.load(x + offset);
      at.prefetch(x + offset, lookahead());
      at.store(squares, value * value);
    });
  }

  // Calls use(at, u^-beta) along line i.
  template <bool ThreeQuarters, class Use>
  void respond(const T* squares, Index i, Index n, Use use) const {
    windows(squares, i, g.before, n, [&](auto at, V sum) {
      const V u = k + alpha * sum;
      use(at, ThreeQuarters ? power_minus_three_quarters(u) : power(u, -beta));
    });
  }

  // Calls use(at, sum) along line i, for windows that start `reach` channels back.
  template <class Use>
  void windows(const T* ring, Index i, Index reach, Index n, Use use) const {
    const auto tap = [&](Index j) { return ring + g.neighbour<Last>(i, j - reach); };
    const Index size = g.before + g.after + 1;
    if (size == 5) {  // the usual one
      const T *a = tap(0), *b = tap(1), *c = tap(2), *d = tap(3), *e = tap(4);
      return for_vectors<Stored>(n, [&](auto at) {
        use(at, (at.load(a) + at.load(b)) + (at.load(c) + at.load(d) + at.load(e)));
      });
    }
    for_vectors<Stored>(n, [&](auto at) {
      V sum = at.load(tap(0));
      for (Index j = 1; j < size; ++j) sum += at.load(tap(j));
      use(at, sum);
    });
  }

  Geometry g;
  T k, alpha, beta;
  const Stored *x, *dy;
  Sink<Stored> result;
};

}  // namespace

void run_lrn(const Call& call) {
  call.with_types([&](auto x, auto) {
    using Stored = decltype(x);
    const Geometry geometry(call, kLanes<Wide<Stored>>);
    geometry.last ? Pipeline<Stored, true>(call, geometry).run(call.threads)
                  : Pipeline<Stored, false>(call, geometry).run(call.threads);
  });
}

}  // namespace jaxnorm
