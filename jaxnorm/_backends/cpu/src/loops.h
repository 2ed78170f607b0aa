// Loops over an array in vectors. A loop body is written once, against a cursor `at`:
//   at.load(p), at.store(p, v)   the cursor's vector of the array that starts at p
//   at.inside(v, filler)         v, with the filler or else zeros in lanes beyond the array's end
//   at.prefetch(p, ahead)        asks for what lies `ahead` values further on
#pragma once

#include <algorithm>
#include <array>

#include "storage.h"

namespace jaxnorm {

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
  void store(Sink<Stored> sink, Vec<T> v, Index ahead = 0) const {
    const Encoded<Stored> bytes = encode<Stored>(v);
    if (sink.streams) return isa::stream(sink.data + i, bytes);
    if (ahead) prefetch(sink.data, ahead);
    write(sink.data + i, bytes);
  }
  Vec<T> inside(Vec<T> v, Vec<T> = Vec<T>{}) const { return v; }

  // Once for each cache line is enough. The address may lie beyond the array.
  template <class Stored>
  void prefetch(const Stored* p, Index ahead) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(p + i) + ahead * sizeof *p;
    if (slot * sizeof(Encoded<Stored>) % kCacheLine == 0) {
      __builtin_prefetch(reinterpret_cast<void*>(address));
    }
  }
};

// The cursor on the last n values, which are fewer than a vector holds.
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
  void store(Sink<Stored> sink, Vec<T> v, Index = 0) const {
    store(sink.data, v);
  }
  Vec<T> inside(Vec<T> v, Vec<T> filler = Vec<T>{}) const {
    return lane_numbers<T>() < T(n) ? v : filler;
  }
  template <class Stored>
  void prefetch(const Stored* p, Index ahead) const {
    Whole<T>{i}.prefetch(p, ahead);
  }
};

// Calls body(at) over the values from `begin` to `end`.
template <class T, int Unroll = 1, class Body>
void for_vectors(Index begin, Index end, Body body) {
  Index i = begin;
  for (; i + Unroll * kLanes<T> <= end; i += Unroll * kLanes<T>) {
#pragma GCC unroll 4
    for (int slot = 0; slot < Unroll; ++slot) body(Whole<T>{i + slot * kLanes<T>, slot});
  }
  if (i == end) return;
  for (; Unroll > 1 && i + kLanes<T> <= end; i += kLanes<T>) body(Whole<T>{i});
  if (i < end) body(Tail<T>{i, end - i});
}

template <class T, int Unroll = 1, class Body>
void for_vectors(Index n, Body body) {
  for_vectors<T, Unroll>(0, n, body);
}

// How many terms a running sum takes before it is added to a more accurate one.
constexpr Index kTermsPerSum = 256;

// N sums over an array of n values, whose lanes are still to be added up.
// body(at, sums) adds terms from inside the array to the vectors sums[0..N).
template <class T, int N, int Unroll = 1, class Body>
std::array<Vec<T>, N> sum_vectors(Index n, Body body) {
  constexpr Index kSegment = kTermsPerSum * kLanes<T>;
  std::array<Vec<T>, N> totals{}, excess{};
  for (Index begin = 0;; begin += kSegment) {
    std::array<Vec<T>, N> sums[Unroll] = {};
    for_vectors<T, Unroll>(begin, std::min(n, begin + kSegment),
                           [&](auto at) { body(at, sums[at.slot].data()); });
    for (int slot = 1; slot < Unroll; ++slot) {
      for (int k = 0; k < N; ++k) sums[0][k] += sums[slot][k];
    }
    if (__builtin_expect(n <= kSegment, true)) return sums[0];
    for (int k = 0; k < N; ++k) {  // Kahan's summation
      const Vec<T> term = sums[0][k] - excess[k], total = totals[k] + term;
      excess[k] = (total - totals[k]) - term;
      totals[k] = total;
    }
    if (begin + kSegment >= n) return totals;
  }
}

}  // namespace jaxnorm
