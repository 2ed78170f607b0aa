// Loads and stores of the four stored dtypes. Half precision is computed with as float.
#pragma once

#include "simd.h"

namespace jaxnorm {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};
// Bfloat16 that is walked two vectors at a time, as pairs.h describes.
enum class PairedBFloat16 : uint16_t {};

template <class Stored>
using Wide = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
using Halves = Vec<uint16_t, kVectorBytes / 2>;

inline Floats as_floats(Words w) { return bit_cast<Floats>(w); }
inline Words as_words(Floats v) { return bit_cast<Words>(v); }

// Sixteen-bit values to and from the upper halves of words.
#if defined(__AVX2__)
inline Words load_upper(const void* p) {
  const __m256i spread =
      _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                       -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return bit_cast<Words>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read<__m128i>(p)), spread));
}
inline Halves upper_halves(Words w) {
  const __m256i gather = _mm256_set1_epi64x(0x0f0e0b0a07060302);
  const __m256i packed = _mm256_shuffle_epi8(bit_cast<__m256i>(w), gather);
  return bit_cast<Halves>(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08)));
}
#else
inline Words load_upper(const void* p) {
  return __builtin_convertvector(read<Halves>(p), Words) << 16;
}
inline Halves upper_halves(Words w) { return __builtin_convertvector(w >> 16, Halves); }
#endif

inline Floats load(const float* p) { return read<Floats>(p); }
inline Vec<double> load(const double* p) { return read<Vec<double>>(p); }
inline Floats load(const BFloat16* p) { return as_floats(load_upper(p)); }

inline Floats load(const Float16* p) {
#ifdef __F16C__
  return _mm256_cvtph_ps(read<__m128i>(p));
#else
  const Words bits = load_upper(p), magnitude = (bits & 0x7fff0000) >> 3;
  const Words normal = magnitude + (112u << 23), special = magnitude | 0x7f800000;
  const Words subnormal = as_words(as_floats(magnitude + (113u << 23)) - 0x1p-14f);
  const Words exponent = magnitude >> 23;
  return as_floats((exponent == 0    ? subnormal
                    : exponent == 31 ? special
                                     : normal) |
                   (bits & 0x80000000));
#endif
}

// The bytes that hold `v` in an array of the first argument's type.
inline Floats encode(float*, Floats v) { return v; }
inline Vec<double> encode(double*, Vec<double> v) { return v; }

// Adds half a unit in bfloat16's last place. Unlike an integer addition, that keeps every
// NaN. Exact ties go away from zero; see round_to_even for where they matter.
inline Words round_upper(Floats v) {
  return as_words(v + as_floats(as_words(v) & 0xff800000) * 0x1p-8f);
}
inline Halves encode(BFloat16*, Floats v) { return upper_halves(round_upper(v)); }

inline Halves encode(Float16*, Floats v) {
#ifdef __F16C__
  return bit_cast<Halves>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words bits = as_words(v), magnitude = bits & 0x7fffffff;
  const Floats size = as_floats(magnitude);
  const Words normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Words subnormal = as_words(size + 0.5f) - 0x3f000000;
  const Words special = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words half = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
  return upper_halves(half << 16 | (bits & 0x80000000));
#endif
}

template <class Stored>
void store(Stored* p, Vec<Wide<Stored>> v) {
  write(p, encode(p, v));
}

// An array that is written once, from start to end. A streaming one is aligned to vectors, and
// bypasses the caches: its lines need not be read first, and do not push the inputs out.
template <class Stored>
struct Sink {
  Stored* data;
  bool streaming;

  Sink operator+(Index offset) const { return {data + offset, streaming}; }
};

template <class Stored, class Bytes>
void write(Sink<Stored> sink, Bytes bytes) {
#ifdef __AVX2__
  if constexpr (sizeof bytes == 32) {  // narrower stores are slower when they stream
    if (sink.streaming) {
      return _mm256_stream_si256(reinterpret_cast<__m256i*>(sink.data), bit_cast<__m256i>(bytes));
    }
  }
#endif
  write(sink.data, bytes);
}

template <class Stored>
void store(Sink<Stored> sink, Vec<Wide<Stored>> v) {
  write(sink, encode(sink.data, v));
}

// Asks for the line `ahead` values after p, which may lie beyond the array.
template <class Stored>
void prefetch(const Stored* p, Index ahead) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(p) + ahead * sizeof *p));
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

}  // namespace jaxnorm
