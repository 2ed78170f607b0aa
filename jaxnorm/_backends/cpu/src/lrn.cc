// Local response norm: x is (outer, channels, inner). With u = k + alpha * (window sum of x^2):
//   y = x u^-beta
//   dx = dy u^-beta - 2 alpha beta x (mirrored window sum of dy x u^(-beta - 1))
//
// Lines of x flow through a pipeline of short loops, which hand on their results in rings of
// lines that stay in the cache. With channels last, a line is one position's channels and a window
// runs along it. With channels first, it is a strip of one channel and a window runs across lines.
// Each window is summed afresh: a sliding sum loses everything after one large value.
//
// Where u is extreme, its powers leave the working type's range although the results do not.
// Such a block is computed again, slowly, in a wider type.
#include "chunks.h"
#include "elementary.h"
#include "loops.h"

namespace jaxnorm {
namespace {

constexpr Index kLongestStrip = 1024;  // so that the rings stay in the first-level cache
constexpr Index kLookahead = 1024;

// `lines` lines of n values, the first at `offset` in x.
struct Block {
  Index offset, lines, n;
};

struct Geometry {
  const Call& call;
  const Index lanes, outer = call.sizes[0], channels = call.sizes[1], inner = call.sizes[2];
  const Index before = checked_reach(call.window.before), after = checked_reach(call.window.after);
  const bool last = inner == 1;
  // In x.
  const Index line = last ? channels : even_strip(inner, kLongestStrip, 2 * lanes);
  const Index stride = last ? channels : inner;
  const Index lines = last ? ceil_div(kValuesPerTask, line) : channels;
  const Index blocks = last ? ceil_div(outer, lines) : outer * ceil_div(inner, line);
  // In a ring, whose length is a power of two. With channels last, the lag lets the stores settle.
  const Index margin = last ? round_up(std::max(before, after), lanes) : 0;
  const Index pitch = round_up(line, lanes) + margin, lag = last ? 1 : std::max(before, after);
  const Index ring = Index(1) << (lag ? std::ilogb(lag) + 2 : 0);

  Index checked_reach(Index reach) const {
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
};

template <class Stored, bool Last>
struct Pipeline {
  using T = Wide<Stored>;
  using V = Vec<T>;
  using Exact = std::conditional_t<std::is_same_v<T, float>, double, long double>;
  static constexpr int kRings = 3;
  // u^(-beta - 1) may take this much of the exponent's range. The rest is for dy and x.
  static constexpr T kSafeBits = 0.55 * std::numeric_limits<T>::max_exponent;

  struct Range {
    V low = splat(T(1)), high = splat(T(1));
  };

  const Call& call;
  const Geometry g;
  const T k = call.window.k, alpha = call.window.alpha, beta = call.window.beta;
  const T highest_u = std::exp2(kSafeBits / (std::abs(beta) + 1));
  const Stored* const x = call.input<Stored>("x", call.values);
  const Stored* const dy =
      call.operation == kLrnBackward ? call.input<Stored>("dy", call.values) : nullptr;
  const Sink<Stored> result = call.sink<Stored>(dy ? "dx" : "y", g.stride);

  void run() const {
    const Threads& threads = call.threads;
    const Index per_task = ceil_div(kValuesPerTask, g.lines * g.line),
                tasks = ceil_div(g.blocks, per_task);
    const Scratch<T> scratch(threads.workers(tasks), kRings * g.ring_length());
    std::fill(scratch[0], scratch[threads.workers(tasks)], 0);
    const Scratch<Exact> exact(threads.workers(tasks), 2 * g.channels);
    threads.run(tasks, [&](Index task, Index worker) {
      for (Index i = task * per_task; i < std::min(g.blocks, (task + 1) * per_task); ++i) {
        const Range u = beta == T(0.75) ? run_block<true>(*this, g.block(i), scratch[worker])
                                        : run_block<false>(*this, g.block(i), scratch[worker]);
        if (isa::any((u.high > highest_u) | (u.low < 1 / highest_u))) {
          redo_block(g.block(i), exact[worker]);
        }
      }
    });
  }

  [[gnu::cold]] void redo_block(Block block, Exact* scratch) const {
    isa::finish_streaming();
    for (Index i = 0; i < (Last ? block.lines : block.n); ++i) {
      redo_position(block.offset + i * (Last ? g.channels : 1), scratch, scratch + g.channels);
    }
  }

  // All channels of the position that starts at `offset`.
  void redo_position(Index offset, Exact* direct, Exact* shares) const {
    const auto at = [&](const Stored* p, Index c) {
      return Exact(load_one(p + offset + c * g.inner));
    };
    const auto window = [&](Index c, Index back, Index ahead, auto term) {
      Exact sum = 0;
      for (Index j = std::max<Index>(c - back, 0); j <= c + ahead && j < g.channels; ++j) {
        sum += term(j);
      }
      return sum;
    };
    for (Index c = 0; c < g.channels; ++c) {
      const Exact u =
          k + alpha * window(c, g.before, g.after, [&](Index j) { return at(x, j) * at(x, j); });
      direct[c] = at(dy ? dy : x, c) * std::pow(u, -Exact(beta));
      shares[c] = direct[c] * at(x, c) / u;
    }
    for (Index c = 0; c < g.channels; ++c) {
      Exact value = direct[c];
      if (dy) {
        value -= 2 * at(x, c) * alpha * beta *
                 window(c, g.after, g.before, [&](Index j) { return shares[j]; });
      }
      Tail<T>{offset + c * g.inner, 1}.store(result.data, splat(T(value)));
    }
  }

  // Takes a copy of the pipeline, which no store can alias, so that it stays in registers.
  template <bool ThreeQuarters>
  HOT_LOOPS static Range run_block(const Pipeline self, Block block, T* rings) {
    const Geometry& g = self.g;
    T *const squares = rings, *const shares = squares + g.ring_length();
    T* const direct = shares + g.ring_length();
    Range range;
    // Each stage keeps far enough behind the last that its window has been written.
    for (Index lead = 0; lead < block.lines + 2 * g.lag; ++lead) {
      const auto stage = [&](Index number, auto work) {
        const Index i = lead - number * g.lag;
        if (i >= 0 && i < block.lines) work(i, block.offset + i * g.stride);
      };
      stage(0, [&](Index i, Index offset) { self.square(offset, block.n, squares + g.place(i)); });
      if (!self.dy) {
        stage(1, [&](Index i, Index offset) {
          self.template respond<ThreeQuarters>(
              squares, i, block.n, range, [&](auto at, Power<V> power) {
                at.store(self.result + offset, at.load(self.x + offset) * power.value,
                         self.lookahead());
              });
        });
        continue;
      }
      stage(1, [&](Index i, Index offset) {
        self.template respond<ThreeQuarters>(
            squares, i, block.n, range, [&](auto at, Power<V> power) {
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
          at.store(self.result + offset, own - weight * at.load(self.x + offset) * sum,
                   self.lookahead());
        });
      });
    }
    return range;
  }

  Index lookahead() const { return Last ? kLookahead : 2 * g.stride; }

  void square(Index offset, Index n, T* squares) const {
    for_vectors<T, kVectorsPerStep>(n, [&](auto at) {
      const V value = at.load(x + offset);
      at.prefetch(x + offset, lookahead());
      at.store(squares, value * value);
    });
  }

  // Calls use(at, u^-beta) along line i, and widens `range` to hold u.
  template <bool ThreeQuarters, class Use>
  void respond(const T* squares, Index i, Index n, Range& range, Use use) const {
    windows(squares, i, g.before, n, [&](auto at, V sum) {
      const V u = at.inside(k + alpha * sum, splat(T(1)));
      range.low = u < range.low ? u : range.low;
      range.high = u > range.high ? u : range.high;
      use(at, ThreeQuarters ? power_minus_three_quarters(u) : power(u, -beta));
    });
  }

  // Calls use(at, sum) along line i, for windows that start `reach` channels back.
  template <class Use>
  void windows(const T* ring, Index i, Index reach, Index n, Use use) const {
    const auto tap = [&](Index j) { return ring + g.neighbour<Last>(i, j - reach); };
    const Index size = g.before + g.after + 1;
    if (kIsUsual<Stored> && size == 5) {  // the usual one
      const T *a = tap(0), *b = tap(1), *c = tap(2), *d = tap(3), *e = tap(4);
      return for_vectors<T>(n, [&](auto at) {
        use(at, (at.load(a) + at.load(b)) + (at.load(c) + at.load(d) + at.load(e)));
      });
    }
    for_vectors<T>(n, [&](auto at) {
      V sum = at.load(tap(0));
      for (Index j = 1; j < size; ++j) sum += at.load(tap(j));
      use(at, sum);
    });
  }
};

}  // namespace

void run_lrn(const Call& call) {
  call.require_operation({kLrnForward, kLrnBackward});
  call.with_types([&](auto x, auto) {
    using Stored = decltype(x);
    const Geometry geometry{call, kLanes<Wide<Stored>>};
    geometry.last ? Pipeline<Stored, true>{call, geometry}.run()
                  : Pipeline<Stored, false>{call, geometry}.run();
  });
}

}  // namespace jaxnorm
