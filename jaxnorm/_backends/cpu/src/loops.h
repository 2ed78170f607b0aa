// Loops over an array in vectors. A loop body is written once, against a cursor `at`:
//   at.load(p), at.store(p, v)   the cursor's vector of the array that starts at p
//   at.fresh(v)                  v with zeros in lanes that must not be counted
//   at.prefetch(p, ahead)        asks for what lies `ahead` values further on
#pragma once

#include <algorithm>
#include <array>

#include "pairs.h"

namespace jaxnorm {

struct Inside {
  Index i;
  int slot;

  template <class Stored>
  void prefetch(const Stored* p, Index ahead) const {
    if (starts_line<Stored>(slot)) jaxnorm::prefetch(p + i, ahead);
  }
  template <class Stored>
  void prefetch(Sink<Stored> sink, Index ahead) const {
    if (starts_line<Stored>(slot)) jaxnorm::prefetch(sink + i, ahead);
  }
  template <class Stored>
  auto load(const Stored* p) const {
    return jaxnorm::load(p + i);
  }
  template <class Array, class V>
  void store(Array p, V v) const {
    jaxnorm::store(p + i, v);
  }
  template <class V>
  V fresh(V v) const {
    return v;
  }
};

// The last vector of an array of n values steps back and overlaps its predecessor, so a body must
// give the same result when it runs twice. Only arrays shorter than a vector need copies.
template <class T>
struct AtEnd {
  Index n, remaining;

  template <class Stored>
  Vec<T> load(const Stored* p) const {
    return n >= kLanes<T> ? jaxnorm::load(p + n - kLanes<T>) : load_short(p, n);
  }
  template <class Stored>
  void store(Stored* p, Vec<T> v) const {
    n >= kLanes<T> ? jaxnorm::store(p + n - kLanes<T>, v) : store_short(p, n, v);
  }
  template <class Stored>
  void store(Sink<Stored> sink, Vec<T> v) const {
    store(sink.data, v);
  }
  template <class Array>
  void prefetch(Array, Index) const {}
  Vec<T> fresh(Vec<T> v) const {
    const Vec<T> lane = lane_numbers<T>();
    const T first = n >= kLanes<T> ? kLanes<T> - remaining : 0;
    const auto is_fresh = (lane >= first) & (lane < first + T(remaining));
    return is_fresh ? v : Vec<T>{};
  }
};

// Calls body(at, slot) over [begin, end) of arrays like one of `Stored`. Neighbouring vectors get
// different slots < Unroll.
template <class Stored, int Unroll, class Body>
void for_slots(Index begin, Index end, Body body) {
  using T = Wide<Stored>;
  constexpr int kStep = kIsPaired<Stored> ? 2 : 1;
  const auto visit = [&](Index i, int slot) {
    if constexpr (kIsPaired<Stored>) {
      Pending pending;
      body(InPair{i, slot, pending}, slot);
      body(InPair{i, slot + 1, pending}, (slot + 1) % Unroll);
    } else {
      body(Inside{i, slot}, slot);
    }
  };
  Index i = begin;
  if constexpr (Unroll > kStep) {
    for (; i + Unroll * kLanes<T> <= end; i += Unroll * kLanes<T>) {
#pragma GCC unroll 8
      for (int slot = 0; slot < Unroll; slot += kStep) visit(i + slot * kLanes<T>, slot);
    }
  }
  for (; i + kStep * kLanes<T> <= end; i += kStep * kLanes<T>) visit(i, 0);
  if constexpr (!kIsPaired<Stored>) {
    if (i < end) body(AtEnd<T>{end, end - i}, Unroll - 1);
  }
}

template <class Stored, int Unroll = 1, class Body>
void for_vectors(Index n, Body body) {
  for_slots<Stored, Unroll>(0, n, [&](auto at, int) { body(at); });
}

// How many terms a running sum takes before it is added to a more accurate one.
constexpr Index kTermsPerSum = 256;

// N sums over an array of n values, whose lanes are still to be added up.
// body(at, sums) adds fresh terms to the vectors sums[0..N).
template <class Stored, int N, int Unroll, class Body>
std::array<Vec<Wide<Stored>>, N> sum_vectors(Index n, Body body) {
  using V = Vec<Wide<Stored>>;
  constexpr Index kSegment = kTermsPerSum * kLanes<Wide<Stored>>;
  std::array<V, N> totals{}, excess{};
  for (Index begin = 0;; begin += kSegment) {
    std::array<V, N> sums[Unroll] = {};
    for_slots<Stored, Unroll>(begin, std::min(n, begin + kSegment),
                              [&](auto at, int slot) { body(at, sums[slot].data()); });
#pragma GCC unroll 8
    for (int slot = 1; slot < Unroll; ++slot) {
      for (int k = 0; k < N; ++k) sums[0][k] += sums[slot][k];
    }
    if (n <= kSegment) return sums[0];
    for (int k = 0; k < N; ++k) {  // Kahan's summation
      const V term = sums[0][k] - excess[k], total = totals[k] + term;
      excess[k] = (total - totals[k]) - term;
      totals[k] = total;
    }
    if (begin + kSegment >= n) return totals;
  }
}

}  // namespace jaxnorm
