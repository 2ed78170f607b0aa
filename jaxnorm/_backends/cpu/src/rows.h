// What the row kernel's two passes share. x is (problems, lines, groups, width), and each run of
// `width` values, a row, has its own statistics. The parameters span a line.
//
// A row comes from memory once, and from the cache for its second sweep. Rows go in blocks, with
// one lane of a vector for each, so that narrow ones share the cost of their statistics.
#pragma once

#include <vector>

#include "chunks.h"
#include "formulas.h"
#include "loops.h"

namespace jaxnorm {

// The two usual calls have loops of their own. The third kind asks about everything as it runs.
enum class RowKind { kLayer, kRms, kAny };

// A block of this many values stays in the first-level cache until its second sweep.
constexpr Index kValuesPerBlock = 2048;
// The second sweep prefetches the next block, or if that is short, this many values ahead.
constexpr Index kLeastLookahead = 1024;

// It is passed by value, so that no store can alias it and it stays in registers.
template <class In, class Out, RowKind Kind>
struct Rows {
  using T = Wide<In>;
  using V = Vec<T>;
  static constexpr bool kAny = Kind == RowKind::kAny;
  static constexpr int kUnroll = kAny ? 1 : 4;

  explicit Rows(const Call& call)
      : groups(call.sizes[2]),
        width(call.sizes[3]),
        rows(call.values / width),
        inverse_width(1.0 / width),
        options(call.norm),
        ending(call),
        x(call.input<In>("x", call.values)),
        mask(call.optional_input<T>("mask", rows)),
        scale(call.parameter<T>("scale", call.sizes[0], groups * width)),
        bias(call.has("bias") ? call.parameter<T>("bias", call.sizes[0], groups * width)
                              : Parameter<T>{}) {}

  bool centers() const { return kAny ? options.center : Kind == RowKind::kLayer; }
  bool has_bias() const { return kAny ? bias.data != nullptr : Kind == RowKind::kLayer; }
  bool is_padding(Index row) const { return kAny && mask && mask[row] == 0; }
  Index group_of(Index row) const { return groups == 1 ? 0 : row % groups; }
  Index next_group(Index group) const { return group + 1 == groups ? 0 : group + 1; }

  V centred(V values, T mean) const { return Kind == RowKind::kRms ? values : values - mean; }

  // h * scale + bias, where the parameters start at `column`.
  template <class Cursor>
  V shaped(Cursor at, Index column, V h) const {
    const V scaled = h * at.load(scale.data + column);
    return has_bias() ? scaled + at.load(bias.data + column) : scaled;
  }

  // Afterwards the parameters' `data` is that of one problem.
  void select(Index problem) {
    scale.data = scale[problem];
    bias.data = bias[problem];
  }

  // Points the parameters at copies in the order that paired bfloat16 needs.
  void put_in_lane_order(Index problems, std::vector<T> (&copies)[2]) {
    for (Parameter<T>* parameter : {&scale, &bias}) {
      if (!kIsPaired<In> || !parameter->data) continue;
      std::vector<T>& copy = copies[parameter == &bias];
      copy.assign(parameter->data, (*parameter)[problems - 1] + groups * width);
      to_lane_order<In>(copy.data(), copy.size());
      parameter->data = copy.data();
    }
  }

  Index groups, width, rows;
  T inverse_width;
  NormOptions options;
  Ending<kAny ? Extras::kAny : Extras::kNone, Out> ending;
  const In* x;
  const T* mask;  // 1 or 0 for each row
  Parameter<T> scale, bias;
};

// The first `count` lanes, to and from an array of statistics.
template <class T>
Vec<T> load_lanes(const T* p, Index count) {
  if (count == kLanes<T>) return load(p);
  Vec<T> v{};
  for (Index i = 0; i < count; ++i) v[i] = p[i];
  return v;
}

template <class T>
void store_lanes(T* p, Index count, Vec<T> v) {
  if (count == kLanes<T>) return store(p, v);
  for (Index i = 0; i < count; ++i) p[i] = v[i];
}

// Runs Pass<In, Out, Kind>. `is_usual` says that the call has just the buffers of a usual one.
template <template <class, class, RowKind> class Pass>
void run_row_pass(const Call& call, bool is_usual) {
  is_usual &= extras_of(call) == Extras::kNone && call.has("bias") == call.norm.center;
  // Pairs need copies of the parameters, which only many lines repay.
  const bool in_pairs =
      is_usual && call.sizes[3] % kPair == 0 && call.sizes[1] >= kValuesPerPartial / 2;
  call.with_types(in_pairs, [&](auto x, auto y) {
    using In = decltype(x);
    using Out = decltype(y);
    if constexpr (!kIsPaired<In>) {
      if (!is_usual) return Pass<In, Out, RowKind::kAny>(call).run(call);
    }
    call.norm.center ? Pass<In, Out, RowKind::kLayer>(call).run(call)
                     : Pass<In, Out, RowKind::kRms>(call).run(call);
  });
}

void run_rows_backward(const Call& call);

}  // namespace jaxnorm
