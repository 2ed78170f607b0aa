// From sums to statistics, and from those to the factor that normalizes.
#pragma once

#include <limits>

#include "call.h"

namespace jaxnorm {

// The mean and variance of n values, from the sums of (x - pilot) and of its square.
template <class V>
struct Moments {
  template <class T>
  Moments(V pilot, V sum, V squares, T inverse_n) {
    const V shift = sum * inverse_n, spread = squares * inverse_n - shift * shift;
    mean = pilot + shift;
    var = spread < 0 ? V{} : spread;  // keeps NaN
  }

  V mean, var;
};

// Gives the policy's mean and variance to each of n statistics whose `count` of values is 0.
template <class T, class Count>
void fill_empty(const NormOptions& options, T* mean, T* var, Index n, Count count) {
  const T quotient = options.policy == Policy::kExact ? std::numeric_limits<T>::quiet_NaN() : 0;
  for (Index i = 0; i < n; ++i) {
    if (count(i) != 0) continue;
    mean[i] = options.center ? quotient : 0;
    var[i] = options.guards_input() ? 1 : quotient;
  }
}

// NaN where the square overflowed, and for a layer also where it is so small that flushed terms
// could have changed it. A number there would make plausible outputs.
template <class V>
V inverse_root(V square, const NormOptions& options) {
  using T = Scalar<V>;
  using Limits = std::numeric_limits<T>;
  const T least = options.guards_input() ? T(0x1p12) * Limits::min() : 0;
  const auto is_sound = (square >= least) & (square <= Limits::max());
  return is_sound ? 1 / square_root(square) : splat(Limits::quiet_NaN());
}

template <class V>
V inverse_deviation(V var, const NormOptions& options) {
  return inverse_root(var + Scalar<V>(options.epsilon), options);
}

// The same under any rule for epsilon: 1 / max(deviation, epsilon) or 1 / (deviation + epsilon).
template <class V>
V inverse_divisor(V var, const NormOptions& options) {
  if (options.epsilon_rule == EpsilonRule::kInside) return inverse_deviation(var, options);
  const V deviation = square_root(var), epsilon = splat(Scalar<V>(options.epsilon));
  const V larger = deviation < epsilon ? epsilon : deviation;  // keeps NaN
  const V divisor = options.epsilon_rule == EpsilonRule::kMax ? larger : deviation + epsilon;
  return inverse_root(divisor * divisor, options);
}

// mean(g * h), times the slope of the squared divisor in the variance. At 0 that is taken as 0.
template <class V>
V through_divisor(V mean_gh, V var, const NormOptions& options) {
  if (options.epsilon_rule == EpsilonRule::kInside) return mean_gh;
  const V deviation = square_root(var), epsilon = splat(Scalar<V>(options.epsilon));
  if (options.epsilon_rule == EpsilonRule::kMax) return deviation > epsilon ? mean_gh : V{};
  return deviation > 0 ? mean_gh * (1 + epsilon / deviation) : V{};
}

}  // namespace jaxnorm
