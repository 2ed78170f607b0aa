// Vectors of the widest kind that this build may use, in the compiler's vector extensions.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// Marks a function that holds inner loops. With its lambdas inlined, what they capture stays in
// registers. Sanitized builds skip that, because it would take them many minutes.
#ifdef JAXNORM_SANITIZE
#define HOT_LOOPS
#else
#define HOT_LOOPS [[gnu::flatten, gnu::noinline]]
#endif

// These keep the usual way through a loop free of jumps.
#define USUALLY(condition) __builtin_expect(bool(condition), true)
#define SELDOM(condition) __builtin_expect(bool(condition), false)

namespace jaxnorm {

using Index = int64_t;

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Bytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Bytes)));
};
template <class T, int Bytes = kVectorBytes>
using Vec = typename VectorOf<T, Bytes>::type;
template <class V>
using Scalar = std::decay_t<decltype(V{}[0])>;
template <class T>
using Unsigned = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
template <class T>
constexpr Index kLanes = kVectorBytes / sizeof(T);

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
using Halves = Vec<uint16_t, kVectorBytes / 2>;

constexpr Index kCacheLine = 64;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class V>
V read(const void* address) {
  V v;
  std::memcpy(&v, address, sizeof v);
  return v;
}

template <class V>
void write(void* address, V v) {
  std::memcpy(address, &v, sizeof v);
}

template <class T>
Vec<T> splat(T value) {
  return value - Vec<T>{};
}

inline Floats as_floats(Words w) { return bit_cast<Floats>(w); }
inline Words as_words(Floats v) { return bit_cast<Words>(v); }

// 0, 1, 2 and so on.
template <class T>
Vec<T> lane_numbers() {
  Vec<T> numbers{};
  for (Index i = 0; i < kLanes<T>; ++i) numbers[i] = i;
  return numbers;
}

// Adds the halves of a vector until one lane is left.
template <class V>
Scalar<V> add_lanes(V v) {
  if constexpr (sizeof(V) == 2 * sizeof(Scalar<V>)) {
    return v[0] + v[1];
  } else {
    using Half = Vec<Scalar<V>, sizeof(V) / 2>;
    return add_lanes(read<Half>(&v) + read<Half>(reinterpret_cast<char*>(&v) + sizeof(Half)));
  }
}

// One step of `add_lanes_of_each`, after which a vector stands for `Count` of them. The first steps
// add neighbouring lanes within 16 bytes, where shuffles are cheap, and the later ones such blocks.
template <Index Count, class V, size_t... I>
V add_neighbours(V a, V b, std::index_sequence<I...>) {
  constexpr Index kAll = sizeof...(I), kBlock = 16 / sizeof a[0];
  constexpr Index kUnit = Count <= kBlock ? 1 : kBlock, kSpan = Count <= kBlock ? kBlock : kAll;
  constexpr auto even = [](Index i) {
    return i % kSpan / (kSpan / 2) * kAll + i / kSpan * kSpan + i % (kSpan / 2) * 2 - i % kUnit;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, even(I)...) +
         __builtin_shufflevector(a, b, (even(I) + kUnit)...);
#else
  const Vec<Unsigned<Scalar<V>>> first{Unsigned<Scalar<V>>(even(I))...};
  return __builtin_shuffle(a, b, first) + __builtin_shuffle(a, b, first + kUnit);
#endif
}

// Lane i of the result is lane sources[i] of `v`.
template <class V>
V permute(V v, Vec<Unsigned<Scalar<V>>> sources) {
#ifdef __clang__
  const V all = v;
  for (Index i = 0; i < kLanes<Scalar<V>>; ++i) v[i] = all[sources[i]];
  return v;
#else
  return __builtin_shuffle(v, sources);
#endif
}

// The sums of neighbouring lanes: those of `a`, and then those of `b`.
template <class V>
V add_pairs(V a, V b) {
  constexpr Index kAll = kLanes<Scalar<V>>, kHalf = 8 / sizeof a[0];  // of 16 bytes
  Vec<Unsigned<Scalar<V>>> order{};
  for (Index i = 0; i < kAll; ++i)
    order[i] = i % (kAll / 2) / kHalf * 2 * kHalf + i / (kAll / 2) * kHalf + i % kHalf;
  return permute(add_neighbours<2>(a, b, std::make_index_sequence<kAll>{}), order);
}

// Lane i of the result is the sum of the lanes of vectors[i], and zero from `count` on.
template <class V, Index Most = kLanes<Scalar<V>>>
V add_lanes_of_each(const V* vectors, Index count) {
  if constexpr (Most == 1) {
    return vectors[0];
  } else {
    constexpr Index kHalf = Most / 2;
    const V low = add_lanes_of_each<V, kHalf>(vectors, count);
    const V high =
        count > kHalf ? add_lanes_of_each<V, kHalf>(vectors + kHalf, count - kHalf) : V{};
    return add_neighbours<Most>(low, high, std::make_index_sequence<kLanes<Scalar<V>>>{});
  }
}

template <class V>
V square_root(V v) {
  for (Index i = 0; i < kLanes<Scalar<V>>; ++i) v[i] = std::sqrt(v[i]);
  return v;
}

}  // namespace jaxnorm
