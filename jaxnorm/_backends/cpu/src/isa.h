// All that differs between instruction sets. No other file names an intrinsic.
#pragma once

#include "simd.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jaxnorm::isa {

// Lane i of the result is the sum of the lanes of vectors[i].
template <class V>
V add_lanes_of_each(const V* vectors) {
  V sums{};
  for (Index i = 0; i < kLanes<Scalar<V>>; ++i) sums[i] = add_lanes(vectors[i]);
  return sums;
}

#if defined(__AVX2__)

// Sixteen-bit values to and from the upper halves of words.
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

// The lower halves of `lower`, whose upper ones are zero, with the upper halves of `upper`.
inline Words merge_halves(Words lower, Words upper) {
  return bit_cast<Words>(
      _mm256_blend_epi16(bit_cast<__m256i>(lower), bit_cast<__m256i>(upper), 0xaa));
}

inline Floats from_float16(Halves h) { return _mm256_cvtph_ps(bit_cast<__m128i>(h)); }
inline Halves to_float16(Floats v) {
  return bit_cast<Halves>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline Floats add_lanes_of_each(const Floats* v) {
  const Floats low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  const Floats high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
  return _mm256_blend_ps(low, high, 0xf0) + _mm256_permute2f128_ps(low, high, 0x21);
}

// Whether a comparison holds in any lane.
template <class Mask>
bool any(Mask mask) {
  return _mm256_movemask_epi8(bit_cast<__m256i>(mask));
}

// Stores of this size can bypass the caches. Narrower ones are slower when they do.
constexpr size_t kStreamBytes = 32;
template <class Bytes>
void stream(void* p, Bytes bytes) {
  _mm256_stream_si256(static_cast<__m256i*>(p), bit_cast<__m256i>(bytes));
}
// On Intel's servers of model 85 they take a tenth to a fifth longer than prefetched stores.
inline bool streams_quickly() {
#ifdef JAXNORM_SANITIZE
  return true;  // so that they are checked on any machine
#else
  return !__builtin_cpu_is("skylake-avx512") && !__builtin_cpu_is("cascadelake") &&
         !__builtin_cpu_is("cooperlake");
#endif
}
// Nothing else orders such stores.
inline void finish_streaming() { _mm_sfence(); }

constexpr bool kHasRootEstimate = true;  // to 11 bits
inline Floats estimate_inverse_root(Floats v) { return _mm256_rsqrt_ps(v); }

#else  // in the compiler's vector extensions alone, but for Arm's float16

inline Words to_upper(Halves h) { return __builtin_convertvector(h, Words) << 16; }
inline Words load_upper(const void* p) { return to_upper(read<Halves>(p)); }
inline Halves upper_halves(Words w) { return __builtin_convertvector(w >> 16, Halves); }
inline Words merge_halves(Words lower, Words upper) { return lower | (upper & 0xffff0000); }

#if defined(__aarch64__)
inline Floats from_float16(Halves h) {
  return bit_cast<Floats>(vcvt_f32_f16(bit_cast<float16x4_t>(h)));
}
inline Halves to_float16(Floats v) {
  return bit_cast<Halves>(vcvt_f16_f32(bit_cast<float32x4_t>(v)));
}
#else
inline Floats from_float16(Halves h) {
  const Words bits = to_upper(h), magnitude = (bits & 0x7fff0000) >> 3;
  const Words normal = magnitude + (112u << 23), special = magnitude | 0x7f800000;
  const Words subnormal = as_words(as_floats(magnitude + (113u << 23)) - 0x1p-14f);
  const Words exponent = magnitude >> 23;
  const Words value = exponent == 0 ? subnormal : exponent == 31 ? special : normal;
  return as_floats(value | (bits & 0x80000000));
}
inline Halves to_float16(Floats v) {
  const Words bits = as_words(v), magnitude = bits & 0x7fffffff;
  const Floats size = as_floats(magnitude);
  const Words normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const Words subnormal = as_words(size + 0.5f) - 0x3f000000;
  const Words special = size == size ? Words{} + 0x7c00 : Words{} + 0x7e00;
  const Words half = size < 0x1p-14f ? subnormal : size < 0x1p16f ? normal : special;
  return upper_halves(half << 16 | (bits & 0x80000000));
}
#endif

template <class Mask>
bool any(Mask mask) {
  const auto halves = bit_cast<Vec<uint64_t>>(mask);
  return halves[0] | halves[1];
}

constexpr size_t kStreamBytes = 0;
template <class Bytes>
void stream(void* p, Bytes bytes);
inline bool streams_quickly() { return false; }
inline void finish_streaming() {}

constexpr bool kHasRootEstimate = false;
Floats estimate_inverse_root(Floats v);

#endif

// Tells the processor that this thread is waiting in a loop.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace jaxnorm::isa
