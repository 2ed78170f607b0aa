// The arithmetic that the row, column and channel kernels share.
//
//   h = (x - mean) * rstd        z = h * scale + bias + skip        y = activation(z)
//   dz = dy * activation'(z)     g = dz * scale
//   dx = rstd * (g - mean(g) - h * mean(g * h))
//
// x is always centred first: folding the mean into the bias would cancel when it is large. And
// rstd is never squared, which would underflow long before dx does.
#pragma once

#include "call.h"
#include "elementary.h"

namespace jaxnorm {

// The mean and variance of n values, from the sums of (x - pilot) and of its square.
template <class V>
struct Moments {
  template <class T>
  Moments(V pilot, V sum, V squares, T inverse_n)
      : shift(sum * inverse_n), mean(pilot + shift), var(squares * inverse_n - shift * shift) {
    var = var < 0 ? V{} : var;  // keeps NaN
  }

  V shift, mean, var;
};

// NaN where the variance overflowed, or is so small that flushed squares could have changed it.
// A number there would make plausible outputs.
template <class V>
V inverse_deviation(V var, double epsilon) {
  using T = Scalar<V>;
  using Limits = std::numeric_limits<T>;
  const V total = var + T(epsilon);
  const auto is_sound = (total >= T(0x1p12) * Limits::min()) & (total <= Limits::max());
  return is_sound ? 1 / square_root(total) : splat(Limits::quiet_NaN());
}

// The same under any rule for epsilon: 1 / max(deviation, epsilon) or 1 / (deviation + epsilon).
template <class V>
V inverse_divisor(V var, const NormOptions& options) {
  if (options.epsilon_rule == EpsilonRule::kInside) return inverse_deviation(var, options.epsilon);
  const V deviation = square_root(var), epsilon = splat(Scalar<V>(options.epsilon));
  const V larger = deviation < epsilon ? epsilon : deviation;  // keeps NaN
  const V divisor = options.epsilon_rule == EpsilonRule::kMax ? larger : deviation + epsilon;
  return inverse_deviation(divisor * divisor, 0);
}

// mean(g * h), times the slope of the squared divisor in the variance. At 0 that is taken as 0.
template <class V>
V through_divisor(V mean_gh, V var, const NormOptions& options) {
  if (options.epsilon_rule == EpsilonRule::kInside) return mean_gh;
  const V deviation = square_root(var), epsilon = splat(Scalar<V>(options.epsilon));
  if (options.epsilon_rule == EpsilonRule::kMax) return deviation > epsilon ? mean_gh : V{};
  return deviation > 0 ? mean_gh * (1 + epsilon / deviation) : V{};
}

// Reads padding that is NaN, infinite or too large to square as 0. Such a value has no gradient.
template <class V>
struct Padding {
  using T = Scalar<V>;

  // `valid` is 1 for values that count and 0 for padding.
  Padding(V x, V valid) {
    const T limit = std::sqrt(std::numeric_limits<T>::max());
    is_kept = (valid != 0) | ((x < limit) & (x > -limit));
  }
  V clean(V v) const { return is_kept ? v : V{}; }

  decltype(V{} < V{}) is_kept;
};

// How much of what is optional a loop is compiled for. The last asks about it as it runs.
enum class Extras { kNone, kRelu, kSilu, kAny };

// The skip and the activation. Arrays are taken at the cursor, `offset` values after their start.
template <Extras E, class Out>
struct Ending {
  Ending() = default;
  explicit Ending(const Call& call)
      : activation(call.norm.activation), skip(call.optional_input<Out>("skip", call.values)) {}

  template <class Cursor, class V>
  V forward(Cursor at, Index offset, V z) const {
    if (E != Extras::kNone && skip) z += at.load(skip + offset);
    if (is(Activation::kRelu)) return V{} > z ? V{} : z;  // keeps NaN
    if (is(Activation::kSilu)) return z * sigmoid(z);
    return z;
  }

  // dz.
  template <class Cursor, class V>
  V backward(Cursor at, Index offset, V z, V dy) const {
    if (E != Extras::kNone && skip) z += at.load(skip + offset);
    if (is(Activation::kRelu)) return z > V{} ? dy : z * 0;  // keeps NaN
    if (is(Activation::kSilu)) {
      const V gate = sigmoid(z);
      return dy * (gate * (1 + z * (1 - gate)));
    }
    return dy;
  }

  bool is(Activation which) const {
    if (E == Extras::kAny) return activation == which;
    return E == (which == Activation::kRelu ? Extras::kRelu : Extras::kSilu);
  }

  Activation activation = Activation::kNone;
  const Out* skip = nullptr;
};

inline Extras extras_but_mask(const Call& call) {
  if (call.norm.activation == Activation::kSilu) return Extras::kSilu;
  if (call.norm.activation == Activation::kRelu) return Extras::kRelu;
  return call.has("skip") || call.has("dskip") ? Extras::kAny : Extras::kNone;
}

// The least that the loops of a call must be compiled for.
inline Extras extras_of(const Call& call) {
  return call.has("mask") ? Extras::kAny : extras_but_mask(call);
}

}  // namespace jaxnorm
