// Layer and RMS norm over the last axes, and group norm of vectors. x is (problems, lines, groups,
// width), and each run of `width` values, a row, has its own statistics. Parameters span a line.
//
// A row comes from memory once, and from the cache for its second sweep. Rows go in blocks, with
// one lane of a vector for each, so that narrow ones share the cost of their statistics.
#include <vector>

#include "chunks.h"
#include "sweeps.h"

namespace jaxnorm {
namespace {

// A block of this many values stays in the first-level cache until its second sweep.
#define kValuesPerBlock TUNE(BLOCK, 2048)
// The second sweep prefetches the next block, or if that is short, this many values ahead.
#define kLeastLookahead TUNE(AHEAD, 1024)
// A pilot whose squared distance from the mean is over this many variances cancels too many bits.
constexpr int kFarPilot = 8;
// More chunks than this only add partial gradients.
#define kMostChunks TUNE(CHUNKS, 32)
// A float32 sum over more lines than this would lose digits.
constexpr Index kLongestChunk = 4096;
// With too few lines for two chunks, a row of two strips or more is shared out by columns.
constexpr Index kStrip = 4096;

// The moments of `count` rows. One sweep is taken about each row's first value, its pilot, and
// where that was far out, one more about the mean.
template <class In, class T = Wide<In>>
HOT_LOOPS Moments<Vec<T>> measure(const In* x, Index width, Index count, bool center,
                                  const T* mask) {
  using V = Vec<T>;
  V sums[kLanes<T>], squares[kLanes<T>];
  T pilots[kLanes<T>] = {};
  const auto sweep = [&](Index r, T pilot) {
    const auto totals = sum_vectors<T, 2, 2>(width, [&](auto at, V* totals) {
      const V d = at.inside(at.load(x + r * width) - pilot);
      totals[0] += d;
      totals[1] += d * d;
    });
    pilots[r] = pilot, sums[r] = totals[0], squares[r] = totals[1];
  };
  const auto moments = [&] {
    const V sum = center ? add_lanes_of_each(sums, count) : V{};
    return Moments<V>(read<V>(pilots), sum, add_lanes_of_each(squares, count), T(1) / width);
  };
  for (Index r = 0; r < count; ++r) {
    if (mask && mask[r] == 0) {  // this gives padding a mean of 0 and a variance of 1
      sums[r] = V{}, squares[r] = V{T(width)};
    } else {
      sweep(r, center ? load_one(x + r * width) : 0);
    }
  }
  const Moments<V> first = moments();
  const auto is_far = first.shift * first.shift > T(kFarPilot) * first.var;
  if (!isa::any(is_far)) return first;
  for (Index r = 0; r < count; ++r) {
    if (is_far[r]) sweep(r, first.mean[r]);
  }
  return moments();
}

// total = x + residual.
template <class In, class Addend>
HOT_LOOPS void add(const In* x, const Addend* residual, In* total, Index n) {
  for_vectors<Wide<In>, 2>(n, [&](auto at) {
    at.prefetch(x, n);
    at.prefetch(residual, n);
    at.prefetch(total, n);
    at.store(total, round_to_even<In>(at.load(x) + at.load(residual)));
  });
}

Index rows_per_block(const Call& call) {
  const Index lanes = call.get("x").dtype == Dtype::kFloat64 ? kLanes<double> : kLanes<float>;
  const Index least = call.operation == Operation::kBackward ? 2 : 1;
  return std::clamp<Index>(kValuesPerBlock / call.sizes[3] / 2 * 2, least, lanes);
}

template <class Sweeps>
class Rows {
  using In = typename Sweeps::Stored;
  using T = Wide<In>;
  using V = Vec<T>;

 public:
  Rows(const Call& call, Sweeps sweeps)
      : call_(call),
        sweeps_(sweeps),
        problems_(call.sizes[0]),
        lines_(call.sizes[1]),
        groups_(call.sizes[2]),
        width_(call.sizes[3]),
        rows_(problems_ * lines_ * groups_),
        block_rows_(rows_per_block(call)),
        mask_(call.optional_input<T>("mask", rows_)),
        scale_(call.parameter<T>("scale", problems_, groups_ * width_)),
        bias_(call.parameter<T>("bias", problems_, groups_ * width_)) {
    require(scale_.data || call.operation == Operation::kMoments, "scale", "is missing");
  }

  void forward() {
    T *const mean = call_.result<T>("mean", rows_), *const var = call_.result<T>("var", rows_);
    const In* const x = sweeps_.x;
    const In* residual = nullptr;
    const BFloat16* narrow_residual = nullptr;
    In* const total = call_.has("residual") ? call_.result<In>("total", call_.values) : nullptr;
    if (total) {
      sweeps_.x = total;
      if (std::is_same_v<In, float> && call_.get("residual").dtype == Dtype::kBFloat16) {
        narrow_residual = call_.input<BFloat16>("residual", call_.values);
      } else {
        residual = call_.input<In>("residual", call_.values);
      }
    }
    // Whole blocks, if they fit in a task.
    const Chunks chunks(problems_, lines_,
                        round_up(ceil_div(kValuesPerTask, groups_ * width_), block_rows_));
    call_.threads.run(chunks.count(), [&](Index chunk, Index) {
      for_blocks(chunks, chunk, [&](Block& block) {
        const Index i = block.first * width_, n = block.count * width_;
        if (residual) add(x + i, residual + i, total + i, n);
        if constexpr (std::is_same_v<In, float>) {
          if (narrow_residual) add(x + i, narrow_residual + i, total + i, n);
        }
        const Moments<V> moments =
            measure(sweeps_.x + i, width_, block.count, call_.norm.center, block.mask);
        for_vectors<T>(block.count, [&](auto at) {
          at.store(mean + block.first, moments.mean);
          at.store(var + block.first, moments.var);
        });
        set_statistics(block, moments.mean, moments.var);
        if (sweeps_.writes_y()) write_y(sweeps_, block);
      });
    });
  }

  void backward() {
    mean_ = call_.input<T>("mean", rows_);
    var_ = call_.input<T>("var", rows_);
    const Index line = groups_ * width_;
    const Index least = std::max(
        {kValuesPerPartial / 2, ceil_div(kValuesPerTask, line), problems_ * lines_ / kMostChunks});
    const Chunks chunks(problems_, lines_, std::min(least, kLongestChunk));
    const ParameterGrads<T> grads(call_, chunks, line);
    if (chunks.count() == 1 && groups_ == 1 && width_ >= 2 * kStrip) {
      return backward_in_strips(grads);
    }
    const auto run_chunk = [&](Index chunk, Index) {
      grads.clear(chunk, 0, line);
      const Strip whole{0, width_, grads.scale[chunk], grads.bias[chunk]};
      for_blocks(chunks, chunk, [&](Block& block) {
        load_statistics(block);
        finish(block, sum_grads(sweeps_, block, whole));
      });
    };
    call_.threads.run({Phase(chunks.count(), run_chunk), grads.adding_up()});
  }

 private:
  // Neighbouring rows of one problem, with a lane for each.
  struct Block {
    Index first, count, width;
    Index column, line;  // where the first row starts in its line, and the line's length
    const T *scale, *bias, *mask;
    V mean, var, rstd, slope, offset;

    Index next(Index column) const { return column + width == line ? 0 : column + width; }

    Coefficients<T> row(Index r) const {
      return {splat(mean[r]),   splat(rstd[r]),       V{}, V{}, splat(slope[r]),
              splat(offset[r]), mask && mask[r] == 0, V{}};
    }

    template <class Cursor>
    Coefficients<T> with_parameters(Coefficients<T> k, Cursor at, Index column) const {
      k.scale = at.load(scale + column);
      if (bias) k.bias = at.load(bias + column);
      return k;
    }
  };

  // Some columns of each row, and where their parameters' gradients go, if anywhere.
  struct Strip {
    Index first, count;
    T *dscale, *dbias;
  };

  struct RowSums {
    V g, gh;
  };

  Block block_at(Index problem, Index first, Index end) const {
    return {first,
            std::min(block_rows_, end - first),
            width_,
            groups_ == 1 ? 0 : first % groups_ * width_,
            groups_ * width_,
            scale_[problem],
            bias_[problem],
            mask_ ? mask_ + first : nullptr,
            V{},
            V{},
            V{},
            V{},
            V{}};
  }

  template <class Visit>
  void for_blocks(const Chunks& chunks, Index chunk, Visit visit) const {
    const Index problem = chunks.problem(chunk), end = chunks.end(chunk) * groups_;
    for (Index first = chunks.begin(chunk) * groups_; first < end; first += block_rows_) {
      Block block = block_at(problem, first, end);
      visit(block);
    }
  }

  void set_statistics(Block& block, V mean, V var) const {
    block.mean = mean, block.var = var, block.rstd = inverse_divisor(var, call_.norm);
  }

  void load_statistics(Block& block) const {
    for_vectors<T>(block.count, [&](auto at) {
      set_statistics(block, at.load(mean_ + block.first), at.load(var_ + block.first));
    });
  }

  void finish(Block& block, const RowSums& sums) const {
    const V factor = block.rstd * (T(-1) / width_);
    block.slope = through_divisor(sums.gh, block.var, call_.norm) * factor;
    block.offset = call_.norm.center ? sums.g * factor : V{};
    if (sweeps_.writes_dx()) write_dx(sweeps_, block);
  }

  void backward_in_strips(const ParameterGrads<T>& grads) const {
    const Index strips = width_ / kStrip, blocks = ceil_div(rows_, block_rows_);
    std::vector<RowSums> sums(blocks * strips);
    const auto load_block = [&](Index i) {
      Block block = block_at(0, i * block_rows_, rows_);
      load_statistics(block);
      return block;
    };
    const auto sum_strip = [&](Index strip, Index) {
      const Index first = strip * kStrip, count = strip + 1 < strips ? kStrip : width_ - first;
      grads.clear(0, first, count);
      for (Index i = 0; i < blocks; ++i) {
        sums[i * strips + strip] =
            sum_grads(sweeps_, load_block(i), {first, count, grads.scale[0], grads.bias[0]});
      }
    };
    const auto finish_block = [&](Index i, Index) {
      RowSums total{};
      for (Index r = 0; r < block_rows_; ++r) {
        double g = 0, gh = 0;
        for (Index s = i * strips; s < (i + 1) * strips; ++s)
          g += sums[s].g[r], gh += sums[s].gh[r];
        total.g[r] = g, total.gh[r] = gh;
      }
      Block block = load_block(i);
      finish(block, total);
    };
    call_.threads.run({Phase(strips, sum_strip), Phase(blocks, finish_block)});
  }

  // Calls body(at, the row's start in x, coefficients) for each vector of a block.
  template <class Body>
  static void map(const Block& block, Body body) {
    for (Index r = 0, column = block.column; r < block.count; ++r, column = block.next(column)) {
      const Coefficients<T> k = block.row(r);
      for_vectors<T, Sweeps::kUnroll>(block.width, [&](auto at) {
        body(at, (block.first + r) * block.width, block.with_parameters(k, at, column));
      });
    }
  }

  HOT_LOOPS static void write_y(const Sweeps& given, const Block& given_block) {
    const Sweeps sweeps = given;
    map(Block(given_block), [&](auto... place) { sweeps.write_y(place...); });
  }

  HOT_LOOPS static void write_dx(const Sweeps& given, const Block& given_block) {
    const Sweeps sweeps = given;
    map(Block(given_block), [&](auto... place) { sweeps.write_dx(place...); });
  }

  // Each row's sums of g and g * h. Adds to the parameters' gradients on the way. Rows with the
  // same parameters go in pairs, which halves the traffic to those.
  HOT_LOOPS static RowSums sum_grads(const Sweeps& given, const Block& given_block, Strip strip) {
    const Sweeps sweeps = given;
    const Block block = given_block;
    V g[kLanes<T>], gh[kLanes<T>];
    const auto sum_rows = [&](auto together, Index r, Index column) {
      constexpr int kRows = decltype(together)::value;
      const Index start = (block.first + r) * block.width + strip.first;
      const Coefficients<T> rows[] = {block.row(r), block.row(r + kRows - 1)};
      const auto sums = sum_vectors<T, 2 * kRows>(strip.count, [&](auto at, V* sums) {
        const Coefficients<T> parameters = block.with_parameters(rows[0], at, column);
        V dscale{}, dbias{};
#pragma GCC unroll 2
        for (int j = 0; j < kRows; ++j) {
          Coefficients<T> k = rows[j];
          k.scale = parameters.scale, k.bias = parameters.bias;
          const auto [dz, h] = sweeps.dz_and_h(at, start + j * block.width, k);
          const V dzh = dz * h;
          sums[2 * j] += dz * k.scale;
          sums[2 * j + 1] += dzh * k.scale;
          dscale = j ? dscale + dzh : dzh;
          dbias = j ? dbias + dz : dz;
        }
        if (strip.dscale) at.store(strip.dscale + column, at.load(strip.dscale + column) + dscale);
        if (strip.dbias) at.store(strip.dbias + column, at.load(strip.dbias + column) + dbias);
      });
      for (int j = 0; j < kRows; ++j) g[r + j] = sums[2 * j], gh[r + j] = sums[2 * j + 1];
    };
    Index r = 0;
    for (; block.line == block.width && r + 2 <= block.count; r += 2) {
      sum_rows(std::integral_constant<int, 2>{}, r, strip.first);
    }
    for (Index column = block.column; r < block.count; ++r, column = block.next(column)) {
      sum_rows(std::integral_constant<int, 1>{}, r, column + strip.first);
    }
    return {add_lanes_of_each(g, block.count), add_lanes_of_each(gh, block.count)};
  }

  const Call& call_;
  Sweeps sweeps_;
  const Index problems_, lines_, groups_, width_, rows_, block_rows_;
  const T* const mask_;  // 1 or 0 for each row
  const Parameter<T> scale_, bias_;
  const T *mean_ = nullptr, *var_ = nullptr;  // in the backward pass
};

}  // namespace

void run_rows(const Call& call) {
  call.require_operation({Operation::kForward, Operation::kBackward, Operation::kMoments});
  const Index width = call.sizes[3],
              ahead = std::max(rows_per_block(call) * width, kLeastLookahead);
  with_sweeps(call, width, ahead, [&](auto sweeps) {
    Rows rows(call, sweeps);
    call.operation == Operation::kBackward ? rows.backward() : rows.forward();
  });
}

}  // namespace jaxnorm
