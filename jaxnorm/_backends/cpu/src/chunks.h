// What the row and column kernels share. Their parameters lie along the reduced axis, so x is
// (problems, outer, width, inner), and every item of work adds to the same parameter gradients.
#pragma once

#include "call.h"

namespace jaxnorm {

// Cuts each problem's items into chunks. The cut depends on the shape alone and the chunks'
// partial gradients are added in order, so the thread count cannot change a result.
struct Chunks {
  Chunks(const Call& call, Index items, Index values_per_item, Index values_per_parameter)
      : problems(call.sizes[0]), items(items) {
    // Long enough to repay clearing and adding up partial gradients, unless too few chunks result.
    const Index worthwhile =
        std::min(ceil_div(64, values_per_parameter), std::max<Index>(4, ceil_div(items, 8)));
    length = std::max({call.has("dy") ? worthwhile : 1, ceil_div(1 << 15, values_per_item),
                       ceil_div(items, 256)});
    per_problem = ceil_div(items, length);
  }

  Index count() const { return problems * per_problem; }
  Index problem(Index chunk) const { return chunk / per_problem; }
  // Items are numbered through all problems.
  Index begin(Index chunk) const { return problem(chunk) * items + chunk % per_problem * length; }
  Index end(Index chunk) const {
    return std::min(begin(chunk) + length, (problem(chunk) + 1) * items);
  }

  Index problems, items, length, per_problem;
};

// Calls body(chunk, worker, dscale, dbias) on every chunk, with two zeroed arrays of `width` to
// add to, and writes their totals to the call's results.
template <class T, class Body>
void sum_parameter_grads(const Call& call, const Chunks& chunks, Index width, Body body) {
  T* const results[] = {call.data<T>("dscale", chunks.problems * width),
                        call.data<T>("dbias", chunks.problems * width)};
  const bool direct = chunks.per_problem == 1;
  const Scratch<T> partial(direct ? 0 : 2 * chunks.count(), width);
  call.threads.run(chunks.count(), [&](Index chunk, Index worker) {
    T* grads[2];
    for (int k = 0; k < 2; ++k) {
      grads[k] = direct ? results[k] + chunk * width : partial[2 * chunk + k];
      std::fill_n(grads[k], width, 0);
    }
    body(chunk, worker, grads[0], grads[1]);
  });
  if (direct) return;
  const Index span = std::max<Index>(256, (1 << 16) / chunks.count());
  call.threads.run(ceil_div(width, span), [&](Index task, Index) {
    const Index first = task * span, n = std::min(span, width - first);
    for (Index chunk = 0; chunk < chunks.count(); ++chunk) {
      for (int k = 0; k < 2; ++k) {
        T* const total = results[k] + chunks.problem(chunk) * width + first;
        const T* const part = partial[2 * chunk + k] + first;
        if (chunk % chunks.per_problem == 0) std::fill_n(total, n, 0);
        for (Index i = 0; i < n; ++i) total[i] += part[i];
      }
    }
  });
}

}  // namespace jaxnorm
