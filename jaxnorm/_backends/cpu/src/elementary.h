// Elementary functions on vectors, accurate to a few units in the last place.
#pragma once

#include <limits>

#include "isa.h"

namespace jaxnorm {

template <class T>
struct Format {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  static constexpr Unsigned<T> kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding this rounds a small number to an integer, and leaves that in the lowest bits.
  static constexpr T kRounder = T(1.5) * T(Unsigned<T>{1} << kMantissa);
  // ln 2, split so that a product with the first part is exact.
  static constexpr T kLn2High = 0.693359375, kLn2Low = -2.1219444005469058277e-4;
};

// The terms of exp's Taylor series from r^N / N! to r^Last / Last!, over r^N.
template <int N, int Last, class V>
V exp_series([[maybe_unused]] V r, double coefficient = 1) {
  const V term = splat(Scalar<V>(coefficient));
  if constexpr (N == Last) {
    return term;
  } else {
    return term + r * exp_series<N + 1, Last>(r, coefficient / (N + 1));
  }
}

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. Flushes to 0, and overflows a little early.
template <class V>
V exponential(V x) {
  using T = Scalar<V>;
  using F = Format<T>;
  // These limits give 2^n the exponent fields of zero and of infinity. NaN passes through them.
  const V low = splat(T(F::kSingle ? -88 : -709)), high = splat(T(F::kSingle ? 89 : 710));
  x = low > x ? low : x;
  x = high < x ? high : x;
  const V rounded = x * T(1.4426950408889634074) + (F::kRounder + F::kBias);
  const V n = rounded - (F::kRounder + F::kBias);
  const V r = x - n * F::kLn2High - n * F::kLn2Low;
  const V power = bit_cast<V>(bit_cast<Vec<Unsigned<T>>>(rounded) << F::kMantissa);
  return exp_series<0, (F::kSingle ? 6 : 12)>(r) * power;
}

// log(u) = e ln(2) + 2 atanh((m - 1) / (m + 1)) for u = 2^e m >= 0 with m near 1.
template <class V>
V logarithm(V u) {
  using T = Scalar<V>;
  using F = Format<T>;
  using Bits = Unsigned<T>;
  const auto bits = bit_cast<Vec<Bits>>(u);
  const Bits to_one = bit_cast<Bits>(T(1)) - bit_cast<Bits>(T(0.70710678118654752));
  const auto exponent = (bits + to_one) >> F::kMantissa;
  const V m = bit_cast<V>(bits - ((exponent - F::kBias) << F::kMantissa));
  const V e = bit_cast<V>(exponent + bit_cast<Bits>(F::kRounder)) - (F::kRounder + F::kBias);
  const V s = (m - 1) / (m + 1);
  constexpr int kLast = F::kSingle ? 9 : 21;
  V series = splat(T(2) / kLast);
#pragma GCC unroll 16
  for (int n = kLast - 2; n > 0; n -= 2) series = series * (s * s) + T(2) / n;
  const V result = s * series + e * T(0.69314718055994530942);
  return u < std::numeric_limits<T>::infinity() ? result : u;
}

// A power of u, and that divided by u.
template <class V>
struct Power {
  V value, over_u;
};

template <class V>
Power<V> power(V u, Scalar<V> exponent) {
  const V value = exponential(exponent * logarithm(u));
  return {value, value / u};
}

template <class V>
Power<V> power_minus_three_quarters(V u) {
  if constexpr (isa::kHasRootEstimate && std::is_same_v<V, Floats>) {
    // An estimate q of u^-1/2 has u q^2 = 1 - e with |e| < 2^-10, and (1 - e)^-p is about 1 + p e.
    const V q = isa::estimate_inverse_root(u), q2 = q * q, e = 1 - u * q2;
    const V value = square_root(q) * (q + q * 0.75f * e);
    return {value, value * (q2 + q2 * e)};
  }
  const V q = 1 / square_root(u), value = q * square_root(q);
  return {value, value * (q * q)};
}

template <class V>
V sigmoid(V z) {
  return 1 / (1 + exponential(-z));
}

}  // namespace jaxnorm
