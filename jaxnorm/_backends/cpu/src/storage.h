// Loads and stores of the four stored dtypes. Half precision is computed with as float.
#pragma once

#include "isa.h"

namespace jaxnorm {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
// Bfloat16 that is walked two vectors at a time, as pairs.h describes.
enum class PairedBFloat16 : uint16_t {};

template <class Stored>
using Wide = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

inline Floats load(const float* p) { return read<Floats>(p); }
inline Vec<double> load(const double* p) { return read<Vec<double>>(p); }
inline Floats load(const BFloat16* p) { return as_floats(isa::load_upper(p)); }
inline Floats load(const Float16* p) { return isa::from_float16(read<Halves>(p)); }

// The bytes that hold `v` in an array of the first argument's type.
inline Floats encode(float*, Floats v) { return v; }
inline Vec<double> encode(double*, Vec<double> v) { return v; }

// Adds half a unit in bfloat16's last place. Unlike an integer addition, that keeps every
// NaN. Exact ties go away from zero; see round_to_even for where they matter.
inline Words round_upper(Floats v) {
  return as_words(v + as_floats(as_words(v) & 0xff800000) * 0x1p-8f);
}
inline Halves encode(BFloat16*, Floats v) { return isa::upper_halves(round_upper(v)); }
inline Halves encode(Float16*, Floats v) { return isa::to_float16(v); }

template <class Stored>
void store(Stored* p, Vec<Wide<Stored>> v) {
  write(p, encode(p, v));
}

// How a result reaches memory. An ordinary store must read its line first, which a prefetch can
// hide. A streaming one bypasses the caches and reads nothing, but must be aligned to vectors.
enum class Stores : uint8_t { kPlain, kPrefetched, kStreaming };

// An array that is written once, from start to end.
template <class Stored>
struct Sink {
  Stored* data;
  Stores stores;

  Sink operator+(Index offset) const { return {data + offset, stores}; }
};

template <class Stored, class Bytes>
void write(Sink<Stored> sink, Bytes bytes) {
  if constexpr (sizeof bytes == isa::kStreamBytes) {
    if (sink.stores == Stores::kStreaming) return isa::stream(sink.data, bytes);
  }
  write(sink.data, bytes);
}

template <class Stored>
void store(Sink<Stored> sink, Vec<Wide<Stored>> v) {
  write(sink, encode(sink.data, v));
}

// Whether that many vectors fill whole cache lines. One prefetch for each line is enough.
template <class Stored>
constexpr bool starts_line(int vectors) {
  return vectors * kLanes<Wide<Stored>> * sizeof(Stored) % kCacheLine == 0;
}

// Asks for the line `ahead` values after p, which may lie beyond the array.
template <class Stored>
void prefetch(const Stored* p, Index ahead) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(p) + ahead * sizeof *p));
}

template <class Stored>
void prefetch(Sink<Stored> sink, Index ahead) {
  if (sink.stores == Stores::kPrefetched) prefetch(sink.data, ahead);
}

// Makes a store round as XLA does. For the sum of two bfloat16 values, which is often a tie.
template <class Stored, class V>
V round_to_even(V v) {
  if constexpr (std::is_same_v<Stored, BFloat16> || std::is_same_v<Stored, PairedBFloat16>) {
    const Words bits = as_words(v);
    return as_floats((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000);
  } else {
    return v;
  }
}

// For arrays shorter than a vector. The missing lanes read as zero.
template <class Stored>
[[gnu::noinline]] auto load_short(const Stored* p, Index n) {
  Stored padded[kLanes<Wide<Stored>>] = {};
  std::memcpy(padded, p, n * sizeof(Stored));
  return load(padded);
}

template <class Stored>
[[gnu::noinline]] void store_short(Stored* p, Index n, Vec<Wide<Stored>> v) {
  const auto bytes = encode(p, v);
  std::memcpy(p, &bytes, n * sizeof(Stored));
}

template <class Stored>
Wide<Stored> load_one(const Stored* p) {
  if constexpr (std::is_floating_point_v<Stored>) {
    return *p;
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    return isa::from_float16(Halves{uint16_t(*p)})[0];
  } else {
    return bit_cast<float>(uint32_t(*p) << 16);
  }
}

}  // namespace jaxnorm
