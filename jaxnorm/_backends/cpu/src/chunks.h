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

struct Chunks {
  Chunks(Index problems, Index items, Index least_length)
      : problems(problems),
        items(items),
        length(ceil_div(items, std::max<Index>(items / least_length, 1))),
        per_problem(ceil_div(items, length)) {}

  Index count() const { return problems * per_problem; }
  Index problem(Index chunk) const { return chunk / per_problem; }
  // Items are numbered through all problems.
  Index begin(Index chunk) const { return problem(chunk) * items + chunk % per_problem * length; }
  Index end(Index chunk) const {
    return std::min(begin(chunk) + length, (problem(chunk) + 1) * items);
  }

  Index problems, items, length, per_problem;
};

// More chunks than 32 only add partial gradients, and a float32 sum over more lines than 4096 would
// lose digits.
inline Chunks chunks_of_lines(Index problems, Index lines, Index line) {
  const Index least =
      std::max({kValuesPerPartial / 2, ceil_div(kValuesPerTask, line), problems * lines / 32});
  return {problems, lines, std::min<Index>(least, 4096)};
}

// The gradient of a scale or a bias, if the call wants it, as the sum of each chunk's.
template <class T>
class ParameterGrad {
 public:
  ParameterGrad(const Call& call, const Name& name, const Chunks& chunks, Index width)
      : chunks_(chunks),
        width_(width),
        result_(call.optional_result<T>(name, chunks.problems * width)),
        partial_(result_ && chunks.per_problem > 1 ? chunks.count() : 0, width) {}

  // Where a chunk adds its terms, or null. `clear` must come first.
  T* operator[](Index chunk) const {
    if (!result_) return nullptr;
    return chunks_.per_problem > 1 ? partial_[chunk] : result_ + chunk * width_;
  }

  void clear(Index chunk, Index first, Index n) const {
    if (result_) std::fill_n((*this)[chunk] + first, n, 0);
  }

  // How many tasks add up the chunks afterwards.
  Index spans() const {
    return chunks_.per_problem > 1 ? chunks_.problems * spans_per_problem() : 0;
  }

  void add_up(Index span) const {
    if (!result_) return;
    const Index problem = span / spans_per_problem(), first = span % spans_per_problem() * kSpan;
    const Index n = std::min(kSpan, width_ - first);
    double totals[kSpan] = {};
    for (Index i = 0; i < chunks_.per_problem; ++i) {
      const T* const part = partial_[problem * chunks_.per_problem + i] + first;
      for (Index j = 0; j < n; ++j) totals[j] += part[j];
    }
    std::copy_n(totals, n, result_ + problem * width_ + first);
  }

  T* result() const { return result_; }

 private:
  static constexpr Index kSpan = 256;

  Index spans_per_problem() const { return ceil_div(width_, kSpan); }

  const Chunks chunks_;
  const Index width_;
  T* const result_;
  const Scratch<T> partial_;
};

template <class T>
struct ParameterGrads {
  ParameterGrads(const Call& call, const Chunks& chunks, Index width)
      : scale(call, "dscale", chunks, width), bias(call, "dbias", chunks, width) {}

  void clear(Index chunk, Index first, Index n) const {
    scale.clear(chunk, first, n);
    bias.clear(chunk, first, n);
  }

  // The phase that follows the chunks.
  Phase adding_up() const { return Phase(scale.spans(), *this); }
  void operator()(Index span, Index) const {
    scale.add_up(span);
    bias.add_up(span);
  }

  const ParameterGrad<T> scale, bias;
};

}  // namespace jaxnorm
