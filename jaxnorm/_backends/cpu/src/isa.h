// All that differs between instruction sets. No other file names an intrinsic.
#pragma once

#include "simd.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jaxnorm::isa {

// Each instruction set has:
//   read_part, write_part      the first bytes of a vector, touching no others; the rest read as 0
//   to_upper, upper_halves     sixteen-bit values to and from the upper halves of words
//   from_float16, to_float16
//   any                        whether a comparison holds in any lane
//   estimate_inverse_root      to 11 bits or more, if kHasRootEstimate

#if defined(__AVX512F__)

template <class V>
V read_part(const void* p, Index bytes) {
  const uint64_t mask = ~uint64_t{0} >> (64 - bytes);
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(mask, p));
  if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(mask, p));
}
template <class V>
void write_part(void* p, Index bytes, V v) {
  const uint64_t mask = ~uint64_t{0} >> (64 - bytes);
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_epi8(p, mask, __m512i(v));
  if constexpr (sizeof(V) == 32) _mm256_mask_storeu_epi8(p, mask, __m256i(v));
}

inline Words to_upper(Halves h) {
  const Words sources = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  const __m512i halves = _mm512_castsi256_si512(__m256i(h));
  return Words(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(sources), halves));
}
inline Halves upper_halves(Words w) {
  const Vec<uint16_t> odd{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  const __m512i packed = _mm512_permutexvar_epi16(__m512i(odd), __m512i(w));
  return read<Halves>(&packed);
}

// These take a full mask because GCC warns about the unmasked forms' undefined operand.
inline Floats from_float16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(h)); }
inline Halves to_float16(Floats v) {
  return Halves(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
}
constexpr bool kHasRootEstimate = true;
inline Floats estimate_inverse_root(Floats v) { return _mm512_maskz_rsqrt14_ps(0xffff, v); }

template <class Mask>
bool any(Mask mask) {
  return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask));
}

#elif defined(__AVX2__)

template <class V>
V read_part(const void* p, Index bytes) {
  const auto is_whole = Words{4, 8, 12, 16, 20, 24, 28, 32} <= uint32_t(bytes);
  __m256i v = _mm256_maskload_epi32(static_cast<const int*>(p), __m256i(is_whole));
  if (sizeof(V) == 16 && bytes % 4) {
    const uint32_t last = read<uint16_t>(static_cast<const char*>(p) + bytes - 2);
    v |= __m256i(Words(Words{2, 6, 10, 14} == uint32_t(bytes)) & last);
  }
  return read<V>(&v);
}
// In pieces, because a masked store takes some of AMD's processors twenty cycles.
template <class V>
void write_part(void* p, Index bytes, V v) {
  if (bytes == sizeof v) return write(p, v);
#pragma GCC unroll 4
  for (Index piece = sizeof(V) / 2; piece >= Index(sizeof v[0]); piece /= 2) {
    const Index at = bytes & -(2 * piece);
    if (bytes & piece)
      std::memcpy(static_cast<char*>(p) + at, reinterpret_cast<char*>(&v) + at, piece);
  }
}

inline Words to_upper(Halves h) {
  const Words spread = Words{0, 2, 4, 6, 8, 10, 12, 14} * 0x01010000 + 0x01008080;
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(h)), __m256i(spread)));
}
inline Halves upper_halves(Words w) {
  const __m256i packed = _mm256_shuffle_epi8(__m256i(w), _mm256_set1_epi64x(0x0f0e0b0a07060302));
  return Halves(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08)));
}

inline Floats from_float16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
inline Halves to_float16(Floats v) { return Halves(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
constexpr bool kHasRootEstimate = true;
inline Floats estimate_inverse_root(Floats v) { return _mm256_rsqrt_ps(v); }

template <class Mask>
bool any(Mask mask) {
  return _mm256_movemask_epi8(__m256i(mask));
}

#else  // in the compiler's vector extensions alone, but for Arm's float16

template <class V>
[[gnu::noinline]] V read_part(const void* p, Index bytes) {
  V v{};
  for (Index i = 0; i < bytes / Index(sizeof v[0]); ++i) {
    v[i] = read<Scalar<V> >(static_cast<const char*>(p) + i * sizeof v[0]);
  }
  return v;
}
template <class V>
[[gnu::noinline]] void write_part(void* p, Index bytes, V v) {
  for (Index i = 0; i < bytes / Index(sizeof v[0]); ++i) {
    write(static_cast<char*>(p) + i * sizeof v[0], v[i]);
  }
}

inline Words to_upper(Halves h) { return __builtin_convertvector(h, Words) << 16; }
inline Halves upper_halves(Words w) { return __builtin_convertvector(w >> 16, Halves); }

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
  const auto halves = bit_cast<Vec<uint64_t> >(mask);
  return halves[0] | halves[1];
}

constexpr bool kHasRootEstimate = false;
Floats estimate_inverse_root(Floats v);

#endif

// AVX2 shuffles cheaply only within each half of a vector, so it takes sixteen-bit values as a pair
// of vectors. The first has values 0-3 and 8-11, and the second has values 4-7 and 12-15.
#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr bool kHasPairs = true;
inline Words pair_to_upper(Words pair, bool second) {
  const __m256i zero{}, both = __m256i(pair);
  return Words(second ? _mm256_unpackhi_epi16(zero, both) : _mm256_unpacklo_epi16(zero, both));
}
inline Words pair_upper_halves(Words first, Words second) {
  return Words(_mm256_packus_epi32(__m256i(first >> 16), __m256i(second >> 16)));
}
inline Floats read_in_pair(const float* p, bool second) {
  p += 4 * second;
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(p)), _mm_loadu_ps(p + 8), 1);
}
inline void write_in_pair(float* p, bool second, Floats v) {
  p += 4 * second;
  _mm_storeu_ps(p, _mm256_castps256_ps128(v));
  _mm_storeu_ps(p + 8, _mm256_extractf128_ps(v, 1));
}
#else
constexpr bool kHasPairs = false;
Words pair_to_upper(Words pair, bool second);
Words pair_upper_halves(Words first, Words second);
Floats read_in_pair(const float* p, bool second);
void write_in_pair(float* p, bool second, Floats v);
#endif

// Streaming stores bypass the caches, and must be aligned. Only finish_streaming orders them.
constexpr size_t kLeastStreamBytes = 32;  // narrower ones are slower than ordinary stores
#if defined(__AVX2__)
template <class V>
void stream(void* p, V v) {
  if constexpr (sizeof v == 32) _mm256_stream_si256(static_cast<__m256i*>(p), __m256i(v));
#ifdef __AVX512F__
  if constexpr (sizeof v == 64) _mm512_stream_si512(static_cast<__m512i*>(p), __m512i(v));
#endif
}
inline void finish_streaming() { _mm_sfence(); }
// The first servers with AVX-512, which lack VBMI, are a tenth to a fifth faster without them.
inline bool streams_quickly() {
  return !__builtin_cpu_supports("avx512f") || __builtin_cpu_supports("avx512vbmi");
}
#else
template <class V>
void stream(void* p, V v);
inline void finish_streaming() {}
inline bool streams_quickly() { return false; }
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
