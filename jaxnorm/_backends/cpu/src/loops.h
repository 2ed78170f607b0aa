// Loops over an array in vectors. A loop body is written once, against a cursor `at`:
//   at.load(p), at.store(p, v)   the cursor's vector of the array that starts at p
//   at.inside(v, filler)         v, with the filler or else zeros in lanes beyond the array's end
//   at.padded()                  the cursor on a full vector, for arrays with room beyond their end
//   at.prefetch(p, ahead)        asks for what lies `ahead` values further on
#pragma once

#include <algorithm>
#include <array>

#include "storage.h"

namespace jaxnorm {

#ifdef JAXNORM_FEW_LOOPS
constexpr bool kFewLoops = true;
#else
constexpr bool kFewLoops = false;
#endif

// Whether a dtype repays the time that loops for special cases take to compile.
template <class Stored>
constexpr bool kIsUsual =
    !kFewLoops && (std::is_same_v<Stored, float> || std::is_same_v<Stored, BFloat16>);

// The cursor on a full vector.
template <class T>
struct Whole {
  Index i;
  int slot = 0;  // its place among the vectors of an unrolled loop

  template <class Stored>
  Vec<T> load(const Stored* p) const {
    return decode<Stored>(read<Encoded<Stored>>(p + i));
  }
  template <class Stored>
  void store(Stored* p, Vec<T> v) const {
    write(p + i, encode<Stored>(v));
  }
  template <class Stored>
  void store(Sink<Stored> sink, Vec<T> v, Index ahead) const {
    const Encoded<Stored> bytes = encode<Stored>(v);
    if constexpr (sizeof bytes >= isa::kLeastStreamBytes) {
      if (SELDOM(sink.streams)) return isa::stream(sink.data + i, bytes);
    }
    prefetch(sink.data, ahead);
    write(sink.data + i, bytes);
  }
  Vec<T> inside(Vec<T> v, Vec<T> = Vec<T>{}) const { return v; }
  Whole padded() const { return *this; }

  // Once for each cache line is enough. The address may lie beyond the array.
  template <class Stored>
  void prefetch(const Stored* p, Index ahead) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(p + i) + ahead * sizeof *p;
    if (slot * sizeof(Encoded<Stored>) % kCacheLine == 0) {
      __builtin_prefetch(reinterpret_cast<void*>(address));
    }
  }
};

// The cursor on the last n values, which need not fill a vector.
template <class T>
struct Tail {
  Index i, n;
  static constexpr int slot = 0;

  template <class Stored>
  Vec<T> load(const Stored* p) const {
    return decode<Stored>(isa::read_part<Encoded<Stored>>(p + i, n * sizeof *p));
  }
  template <class Stored>
  void store(Stored* p, Vec<T> v) const {
    isa::write_part(p + i, n * sizeof *p, encode<Stored>(v));
  }
  template <class Stored>
  void store(Sink<Stored> sink, Vec<T> v, Index) const {
    store(sink.data, v);
  }
  Vec<T> inside(Vec<T> v, Vec<T> filler = Vec<T>{}) const {
    return lane_numbers<T>() < T(n) ? v : filler;
  }
  Whole<T> padded() const { return {i}; }
  template <class Stored>
  void prefetch(const Stored* p, Index ahead) const {
    Whole<T>{i}.prefetch(p, ahead);
  }
};

// The cursor on one vector of the pair that starts at i, in the order that isa.h describes.
// A body may store one bfloat16 result, which is written when both vectors are there.
struct InPair {
  Index i;
  int slot;
  Words* first;  // the first vector's result, until then

  bool is_second() const { return slot % 2; }

  Floats load(const float* p) const { return isa::read_in_pair(p + i, is_second()); }
  Floats load(const BFloat16* p) const {
    return as_floats(isa::pair_to_upper(read<Words>(p + i), is_second()));
  }
  void store(float* p, Floats v) const { isa::write_in_pair(p + i, is_second(), v); }
  void store(Sink<BFloat16> sink, Floats v, Index ahead) const {
    if (!is_second()) {
      *first = round_upper(v);
      return;
    }
    const Words pair = isa::pair_upper_halves(*first, round_upper(v));
    if (SELDOM(sink.streams)) return isa::stream(sink.data + i, pair);
    prefetch(sink.data, ahead);
    write(sink.data + i, pair);
  }
  Floats inside(Floats v) const { return v; }
  InPair padded() const { return *this; }
  void prefetch(const BFloat16* p, Index ahead) const {
    if (slot == 1) Whole<float>{i}.prefetch(p, ahead);
  }
};

// Whether loops over a dtype are faster in pairs.
template <class Stored>
constexpr bool kPairsUp = isa::kHasPairs && std::is_same_v<Stored, BFloat16>;

// Short loop bodies take this many vectors at a time.
constexpr int kVectorsPerStep = kVectorBytes == kCacheLine || kFewLoops ? 1 : 2;
// In pairs, a step takes a whole cache line. Streaming stores of half a line are slow.
template <int Unroll, bool Pairs>
constexpr int kSlots = Pairs ? 4 : Unroll;

template <class T, bool Pairs, class Body, int... Slot>
void take_step(Index i, Body& body, std::integer_sequence<int, Slot...>) {
  if constexpr (Pairs) {
    static_assert(sizeof...(Slot) % 2 == 0);
    Words first{};
    body(InPair{i + Slot / 2 * 2 * kLanes<T>, Slot, &first}...);
  } else {
    body(Whole<T>{i + Slot * kLanes<T>, Slot}...);
  }
}

// Calls body(at...) over an array of n values, with `Unroll` cursors at a time and then with fewer.
template <class T, int Unroll, bool Pairs, class Body>
void for_steps(Index n, Body body) {
  Index unrolled = n & -(Unroll * kLanes<T>);
  for (Index i = 0; i != unrolled; i += Unroll * kLanes<T>) {
    take_step<T, Pairs>(i, body, std::make_integer_sequence<int, Unroll>{});
  }
  if (USUALLY(unrolled == n)) return;
  if constexpr (Unroll > 2) {
    for (; unrolled + 2 * kLanes<T> <= n; unrolled += 2 * kLanes<T>) {
      take_step<T, Pairs>(unrolled, body, std::make_integer_sequence<int, 2>{});
    }
  }
  for (Index i = unrolled; i < n; i += kLanes<T>) {
    body(Tail<T>{i, std::min(n - i, kLanes<T>)});
    if (Unroll == 1) break;
  }
}

// Calls body(at) over an array of n values.
template <class T, int Unroll = 1, bool Pairs = false, class Body>
void for_vectors(Index n, Body body) {
  for_steps<T, kSlots<Unroll, Pairs>, Pairs>(n, [&](auto... at) { (body(at), ...); });
}

// How many terms a running sum may take before it is added to a more accurate one.
constexpr Index kTermsPerSum = 256;
template <class T>
constexpr Index kLongestSum = kTermsPerSum * kLanes<T>;

// N sums over an array of n values, whose lanes are still to be added up.
// body(at, sums) adds terms from inside the array to the vectors sums[0..N).
template <class T, int N, int Unroll = 1, bool Pairs = false, class Body>
std::array<Vec<T>, N> sum_vectors(Index n, Body body) {
  std::array<Vec<T>, N> sums[kSlots<Unroll, Pairs>] = {};
  for_vectors<T, Unroll, Pairs>(n, [&](auto at) { body(at, sums[at.slot].data()); });
  for (int slot = 1; slot < kSlots<Unroll, Pairs>; ++slot) {
    for (int k = 0; k < N; ++k) sums[0][k] += sums[slot][k];
  }
  return sums[0];
}

}  // namespace jaxnorm
