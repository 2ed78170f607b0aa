// The four stored dtypes, to and from vectors. Half precision is computed with as float.
#pragma once

#include "isa.h"

namespace jaxnorm {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

template <class Stored>
using Wide = std::conditional_t<std::is_same_v<Stored, double>, double, float>;
// One vector's values as they lie in memory.
template <class Stored>
using Encoded = std::conditional_t<sizeof(Stored) == 2, Halves, Vec<Wide<Stored>>>;

template <class Stored>
Vec<Wide<Stored>> decode(Encoded<Stored> bytes) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    return as_floats(isa::to_upper(bytes));
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    return isa::from_float16(bytes);
  } else {
    return bytes;
  }
}

// Rounds to bfloat16, in the upper half of each word, by adding half a unit in the last place.
// Unlike an integer addition, that keeps every NaN. Exact ties go away from zero; see
// round_to_even for where they matter.
inline Words round_upper(Floats v) {
  return as_words(v + as_floats(as_words(v) & 0xff800000) * 0x1p-8f);
}

template <class Stored>
Encoded<Stored> encode(Vec<Wide<Stored>> v) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    return isa::upper_halves(round_upper(v));
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    return isa::to_float16(v);
  } else {
    return v;
  }
}

// Makes a store round as XLA does. For the sum of two bfloat16 values, which is often a tie.
template <class Stored, class V>
V round_to_even(V v) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    const Words bits = as_words(v);
    return as_floats((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
  } else {
    return v;
  }
}

template <class Stored>
Wide<Stored> load_one(const Stored* p) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    return bit_cast<float>(uint32_t(*p) << 16);
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    return isa::from_float16(Halves{uint16_t(*p)})[0];
  } else {
    return *p;
  }
}

// A result that is written once. An ordinary store must read its line first, which a prefetch can
// hide. A streaming one bypasses the caches and reads nothing.
template <class Stored>
struct Sink {
  Stored* data;
  bool streams;

  Sink operator+(Index offset) const { return {data + offset, streams}; }
};

}  // namespace jaxnorm
