// Local response norm: x is (outer, channels, inner). With u = k + alpha * (window sum of x^2):
//   y = x u^-beta
//   dx = dy u^-beta - 2 alpha beta x (mirrored window sum of dy x u^(-beta - 1))
//
// A block of x is laid out in scratch as lines, with enough zeros around the channels that a
// window never needs to be cut. Each window is summed afresh, because a sliding sum that adds and
// subtracts loses everything after one large value.
#include "call.h"
#include "elementary.h"
#include "loops.h"

namespace jaxnorm {
namespace {

template <class Stored, bool ThreeQuarters>
class LocalResponse {
  using T = Wide<Stored>;
  using V = Vec<T>;

  // Lines of n values, the first at `offset` in x.
  struct Block {
    Index offset, lines, n;
  };

 public:
  explicit LocalResponse(const Call& call)
      : outer_(call.sizes[0]),
        channels_(call.sizes[1]),
        inner_(call.sizes[2]),
        before_(checked_reach(call.options.at(0))),
        after_(checked_reach(call.options.at(1))),
        reach_(std::max(before_, after_)),
        k_(call.options.at(2)),
        alpha_(call.options.at(3)),
        beta_(call.options.at(4)),
        last_(inner_ == 1),
        // Channels last: a line is a position's channels. Channels first: a channel's positions.
        line_(last_ ? channels_ : strip_length()),
        pitch_(round_up(last_ ? line_ + reach_ : line_, kLanes<T>)),
        lines_(last_ ? ceil_div(kBlockValues, pitch_) : channels_),
        stride_(last_ ? channels_ : inner_),
        step_(last_ ? 1 : pitch_),
        x_(call.data<const Stored>("x", values())),
        dy_(call.optional<const Stored>("dy", values())),
        result_(call.data<Stored>(dy_ ? "dx" : "y", values())) {}

  void run(const Threads& threads) const {
    const Index blocks = last_ ? ceil_div(outer_, lines_) : outer_ * ceil_div(inner_, line_);
    const Index per_task = ceil_div(1 << 15, lines_ * line_), tasks = ceil_div(blocks, per_task);
    const Index margin = round_up(reach_ * step_, kLanes<T>), length = lines_ * pitch_ + 2 * margin;
    const Index workers = threads.workers(tasks);
    const Scratch<T> scratch(3 * workers, length);
    std::vector<char> cleared(workers);
    threads.run(tasks, [&](Index task, Index worker) {
      T *const squares = scratch[3 * worker], *const shares = scratch[3 * worker + 1];
      if (!cleared[worker]) {  // the zeros are never overwritten
        std::fill_n(squares, length, 0);
        std::fill_n(shares, length, 0);
        cleared[worker] = true;
      }
      for (Index i = task * per_task; i < std::min(blocks, (task + 1) * per_task); ++i) {
        dy_ ? backward(block(i), squares + margin, shares + margin, scratch[3 * worker + 2])
            : forward(block(i), squares + margin);
      }
    });
  }

 private:
  static constexpr Index kBlockValues = 1024;

  Index values() const { return outer_ * channels_ * inner_; }

  Index checked_reach(double reach) const {
    require(reach >= 0 && reach < channels_, "the window", "does not fit the channels");
    return reach;
  }

  Index strip_length() const {
    const Index most = std::clamp<Index>(32768 / channels_, 64, 1024);
    return std::min(inner_, round_up(ceil_div(inner_, ceil_div(inner_, most)), 16));
  }

  Block block(Index i) const {
    if (last_) return {i * lines_ * channels_, std::min(lines_, outer_ - i * lines_), line_};
    const Index strips = ceil_div(inner_, line_), first = i % strips * line_;
    return {i / strips * channels_ * inner_ + first, lines_, std::min(line_, inner_ - first)};
  }

  // Runs stages over a block's lines, each far enough behind the last that its window is written.
  template <class... Stage>
  void pipeline(Block block, Stage... stages) const {
    const Index lag = last_ ? 2 : reach_;  // with channels last, only to let the stores settle
    for (Index lead = 0; lead < block.lines + lag * Index(sizeof...(stages) - 1); ++lead) {
      Index line = lead;
      const auto advance = [&](auto stage) {
        if (line >= 0 && line < block.lines) {
          const Index at_x = block.offset + line * stride_, at_scratch = line * pitch_;
          for_vectors<T>(block.n, [&](auto at) { stage(at, at_x, at_scratch); });
        }
        line -= lag;
      };
      (advance(stages), ...);
    }
  }

  auto window(const T* lines, Index before) const {
    return [start = lines - before * step_, step = step_, size = before_ + after_ + 1](auto at,
                                                                                       Index j) {
      const T* const p = start + j;
      if (size == 5) {
        return (at.load(p) + at.load(p + step)) + (at.load(p + 2 * step) + at.load(p + 3 * step)) +
               at.load(p + 4 * step);
      }
      V sum = at.load(p);
      for (Index i = 1; i < size; ++i) sum += at.load(p + i * step);
      return sum;
    };
  }

  struct Response {
    V factor, slope;  // u^-beta and u^(-beta - 1)
  };

  auto response(const T* squares) const {
    return
        [sum = window(squares, before_), k = k_, alpha = alpha_, beta = beta_](auto at, Index j) {
          const V u = k + alpha * sum(at, j);
          if constexpr (ThreeQuarters) {
            const V root = inverse_fourth_root(u), cube = root * root * root;
            return Response{cube, cube * cube * root};
          } else {
            const V factor = exponential(-beta * logarithm(u));
            return Response{factor, factor / u};
          }
        };
  }

  auto square_into(T* squares) const {
    return [x = x_, squares](auto at, Index i, Index j) {
      const V value = at.load(x + i);
      at.store(squares + j, value * value);
    };
  }

  HOT_LOOPS void forward(Block block, T* squares) const {
    pipeline(block, square_into(squares),
             [x = x_, y = result_, response = response(squares)](auto at, Index i, Index j) {
               at.store(y + i, at.load(x + i) * response(at, j).factor);
             });
  }

  HOT_LOOPS void backward(Block block, T* squares, T* shares, T* direct) const {
    const auto share = [=, x = x_, dy = dy_, response = response(squares)](auto at, Index i,
                                                                           Index j) {
      const auto [factor, slope] = response(at, j);
      const V grad = at.load(dy + i);
      at.store(direct + j, grad * factor);
      at.store(shares + j, at.load(x + i) * slope * grad);
    };
    const auto collect = [direct, x = x_, dx = result_, sum = window(shares, after_),
                          weight = 2 * alpha_ * beta_](auto at, Index i, Index j) {
      at.store(dx + i, at.load(direct + j) - weight * at.load(x + i) * sum(at, j));
    };
    pipeline(block, square_into(squares), share, collect);
  }

  const Index outer_, channels_, inner_, before_, after_, reach_;
  const T k_, alpha_, beta_;
  const bool last_;
  const Index line_, pitch_, lines_;  // of a block in scratch
  const Index stride_;                // between lines in x
  const Index step_;                  // between channels in scratch
  const Stored *const x_, *const dy_;
  Stored* const result_;
};

}  // namespace

void run_lrn(const Call& call) {
  call.with_types([&](auto x, auto) {
    using Stored = decltype(x);
    call.options.at(4) == 0.75 ? LocalResponse<Stored, true>(call).run(call.threads)
                               : LocalResponse<Stored, false>(call).run(call.threads);
  });
}

}  // namespace jaxnorm
