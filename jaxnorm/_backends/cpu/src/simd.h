// Vectors of the widest kind that this build may use, in the compiler's vector extensions.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Marks a function that holds inner loops. With its lambdas inlined, what they capture stays in
// registers. Sanitized builds skip that, because it would take them many minutes.
#ifdef JAXNORM_SANITIZE
#define HOT_LOOPS
#else
#define HOT_LOOPS [[gnu::flatten, gnu::noinline]]
#endif

namespace jaxnorm {

using Index = int64_t;

#ifdef __AVX2__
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

template <class V>
V square_root(V v) {
  for (Index i = 0; i < kLanes<Scalar<V>>; ++i) v[i] = std::sqrt(v[i]);
  return v;
}

}  // namespace jaxnorm
