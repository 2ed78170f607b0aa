// Work on items that all add to the same parameter gradients: rows, strips or slabs.
//
// Each problem's items are cut into chunks. The cut depends on the shape alone and the chunks'
// partial gradients are added in order, so the thread count cannot change a result.
#pragma once

#include "call.h"

namespace jaxnorm {

// Enough work to be worth handing out as a task.
constexpr Index kValuesPerTask = 1 << 14;
// A chunk with this many values for each parameter has partial gradients that are small beside it.
constexpr Index kValuesPerPartial = 64;

// The length of the fewest equal strips that cover n values, if each is aligned and not too long.
inline Index even_strip(Index n, Index longest, Index alignment) {
  return std::min(n, round_up(ceil_div(n, ceil_div(n, longest)), alignment));
}

struct Chunks {
  const Index problems, items, least_length;
  const Index length = ceil_div(items, std::max<Index>(items / least_length, 1));
  const Index per_problem = ceil_div(items, length);

  Index count() const { return problems * per_problem; }
  Index problem(Index chunk) const { return chunk / per_problem; }
  // Items are numbered through all problems.
  Index begin(Index chunk) const { return problem(chunk) * items + chunk % per_problem * length; }
  Index end(Index chunk) const {
    return std::min(begin(chunk) + length, (problem(chunk) + 1) * items);
  }
};

// More chunks than 32 only add partial gradients, and a float32 sum over more lines than 4096 would
// lose digits.
inline Chunks chunks_of_lines(Index problems, Index lines, Index line) {
  const Index least =
      std::max({kValuesPerPartial / 2, ceil_div(kValuesPerTask, line), problems * lines / 32});
  return {problems, lines, std::min<Index>(least, 4096)};
}

// The gradients of the scale and the bias, if the call wants them, as the sums of each chunk's.
template <class T>
class ParameterGrads {
 public:
  ParameterGrads(const Call& call, const Chunks& chunks, Index width)
      : chunks_(chunks),
        width_(width),
        results_{call.optional_result<T>("dscale", chunks.problems * width),
                 call.optional_result<T>("dbias", chunks.problems * width)},
        spans_((results_[0] || results_[1]) && chunks.per_problem > 1 ? ceil_div(width, kSpan) : 0),
        partial_(spans_ ? (bool(results_[0]) + bool(results_[1])) * chunks.count() : 0, width) {}

  // Where a chunk adds its terms, or null. `clear` must come first.
  T* scale(Index chunk) const { return part(0, chunk); }
  T* bias(Index chunk) const { return part(1, chunk); }

  void clear(Index chunk, Index first, Index n) const {
    for (T* const grad : {scale(chunk), bias(chunk)}) {
      if (grad) std::fill_n(grad + first, n, 0);
    }
  }

  // The phase that follows the chunks. Each task adds up one span of one problem's gradient.
  Phase adding_up() const { return Phase(2 * chunks_.problems * spans_, *this); }
  void operator()(Index task, Index) const {
    const Index which = task % 2, problem = task / 2 / spans_, first = task / 2 % spans_ * kSpan;
    if (!results_[which]) return;
    const Index n = std::min(kSpan, width_ - first);
    double totals[kSpan] = {};
    for (Index i = 0; i < chunks_.per_problem; ++i) {
      const T* const terms = part(which, problem * chunks_.per_problem + i) + first;
      for (Index j = 0; j < n; ++j) totals[j] += terms[j];
    }
    std::copy_n(totals, n, results_[which] + problem * width_ + first);
  }

 private:
  static constexpr Index kSpan = 256;

  T* part(Index which, Index chunk) const {
    if (!results_[which]) return nullptr;
    if (!spans_) return results_[which] + chunk * width_;
    const bool follows_scale = which == 1 && results_[0];
    return partial_[follows_scale ? chunks_.count() + chunk : chunk];
  }

  const Chunks chunks_;
  const Index width_;
  T* const results_[2];
  const Index spans_;  // in a problem's gradient, or 0 if there is nothing to add up
  const Scratch<T> partial_;
};

}  // namespace jaxnorm
