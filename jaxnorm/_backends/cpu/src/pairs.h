// A faster way through bfloat16 arrays whose runs are multiples of two vectors.
//
// A vector of words holds two vectors' worth of values. A shift gives the even ones as floats and
// a mask the odd ones, and no shuffle is needed to load or to store. The price is that float
// arrays that go with them must be in lane order: in each block, first the even values.
#pragma once

#include <utility>

#include "storage.h"

namespace jaxnorm {

template <class Stored>
constexpr bool kIsPaired = std::is_same_v<Stored, PairedBFloat16>;
constexpr Index kPair = 2 * kLanes<float>;

// What a loop body stored for the even values, until it has run on the odd ones too.
struct Pending {
  Words words[4];  // as many as a body stores
  int stored = 0, merged = 0;
};

// The cursor on the even or the odd values of the block at i.
struct InPair {
  Index i;
  int slot;
  Pending& pending;

  bool odd() const { return slot % 2; }

  Floats load(const float* p) const { return jaxnorm::load(p + i + odd() * kLanes<float>); }
  void store(float* p, Floats v) const { jaxnorm::store(p + i + odd() * kLanes<float>, v); }

  Floats load(const PairedBFloat16* p) const {
    const Words both = read<Words>(p + i);
    return as_floats(odd() ? both & 0xffff0000 : both << 16);
  }

  template <class Array>
  void store(Array p, Floats v) const {
    if (odd()) {
      write(p + i, isa::merge_halves(pending.words[pending.merged++], round_upper(v)));
    } else {
      pending.words[pending.stored++] = round_upper(v) >> 16;
    }
  }

  template <class Array>
  void prefetch(Array p, Index ahead) const {
    if (starts_line<PairedBFloat16>(slot)) jaxnorm::prefetch(p + i, ahead);
  }
  Floats fresh(Floats v) const { return v; }
};

// Where lane i of a block's first or second vector comes from, on the way to lane order or back.
constexpr int source_lane(bool back, int second, int i) {
  return back ? second * kLanes<float> / 2 + i / 2 + i % 2 * kLanes<float> : 2 * i + second;
}

template <bool Back, int Second, int... I>
Floats reorder(Floats a, Floats b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, source_lane(Back, Second, I)...);
#else
  return __builtin_shuffle(a, b, Words{source_lane(Back, Second, I)...});
#endif
}

// Puts n values into the lane order of `Stored`. Does nothing unless that is paired.
template <class Stored, bool Back = false, class T>
void to_lane_order([[maybe_unused]] T* values, [[maybe_unused]] Index n) {
  if constexpr (kIsPaired<Stored>) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>{};
    for (T* block = values; block < values + n; block += kPair) {
      const Floats a = load(block), b = load(block + kLanes<T>);
      store(block, reorder<Back, 0>(a, b, lanes));
      store(block + kLanes<T>, reorder<Back, 1>(a, b, lanes));
    }
  }
}

template <class Stored, class T>
void from_lane_order(T* values, Index n) {
  to_lane_order<Stored, true>(values, n);
}

}  // namespace jaxnorm
