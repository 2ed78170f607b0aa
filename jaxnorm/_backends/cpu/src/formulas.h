// The arithmetic that the row, column and channel kernels share.
//
// With d = x - mean, z = d * gain + bias, gain = rstd * scale and dz the cotangent of z:
//   y = activation(z)
//   dx = dz * gain + d * slope + offset
// x is always centred first: folding the mean into the bias would cancel when it is large.
#pragma once

#include "call.h"
#include "elementary.h"

namespace jaxnorm {

// The mean and variance of n values, from the sums of (x - pilot) and of its square.
struct Moments {
  Moments(double pilot, double sum, double squares, double inverse_n)
      : shift(sum * inverse_n),
        mean(pilot + shift),
        var(std::max(squares * inverse_n - shift * shift, 0.0)) {}  // in this order, keeps NaN

  double shift, mean, var;
};

// The part of dx that flows through the statistics, given the means of g = dz * scale and g * h.
template <class T>
struct Backflow {
  Backflow(T rstd, T mean_g, T mean_gh, bool center)
      : slope(-rstd * mean_gh * rstd), offset(center ? -rstd * mean_g : 0) {}

  T slope, offset;
};

template <NormOptions::Activation A, class V>
V activate(V z) {
  if constexpr (A == NormOptions::kRelu) return V{} > z ? V{} : z;  // keeps NaN
  if constexpr (A == NormOptions::kSilu) return z * sigmoid(z);
  return z;
}

template <NormOptions::Activation A, class V>
V before_activation(V dy, V z) {
  if constexpr (A == NormOptions::kRelu) return z > V{} ? dy : V{};
  if constexpr (A == NormOptions::kSilu) {
    const V gate = sigmoid(z);
    return dy * gate * (1 + z * (1 - gate));
  }
  return dy;
}

}  // namespace jaxnorm
