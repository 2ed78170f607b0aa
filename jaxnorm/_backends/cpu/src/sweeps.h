// What the sweeps that follow the statistics do to one vector, whichever way a kernel walks.
//
//   h = (x - mean) * rstd        z = h * scale + bias + skip        y = activation(z)
//   dz = dy * activation'(z)     g = dz * scale
//   dx = rstd * (g - mean(g) - h * mean(g * h))
//
// x is always centred first: folding the mean into the bias would cancel when it is large. And
// rstd is never squared, which would underflow long before dx does.
#pragma once

#include "elementary.h"
#include "loops.h"
#include "statistics.h"

namespace jaxnorm {

// What goes with a vector of x. Each is a vector of its own, or one value in every lane.
template <class T>
struct Coefficients {
  Vec<T> mean{}, rstd{}, scale{}, bias{};
  Vec<T> mean_g{}, mean_gh{};
  bool has_padding = false;
  Vec<T> valid{};  // if so: 1 for values that count, and 0 for padding
};

template <class T>
struct Terms {
  Vec<T> u, v;
};

// Where the backward pass's two sweeps take turns on small blocks, the first prefetches the next
// block's dy and the second its x. That keeps the memory busy during both.
enum class Prefetching { kBoth, kInTurns };

// What a set of loops is compiled for: no mean and no bias, no more than those two, or any mask,
// skip and activation. The last asks about them as it runs.
enum class Kind { kRms, kPlain, kAny };

// Loops take this by value, so that no store can alias it and it stays in registers.
template <class In, class Out, Kind Loops>
class Sweeps {
 public:
  using Stored = In;
  using T = Wide<In>;
  using V = Vec<T>;
  using K = Coefficients<T>;
  static constexpr bool kIsRms = Loops == Kind::kRms, kIsAny = Loops == Kind::kAny;
  static constexpr int kUnroll = kIsAny ? 1 : kVectorsPerStep;
  static constexpr bool kPairs = !kIsAny && kPairsUp<In> && kPairsUp<Out>;

  // Takes the call's arrays of the size of x. The starts and lengths of all that is swept at a
  // time are multiples of `run`.
  Sweeps(const Call& call, Index run, Index ahead)
      : x(call.input<In>("x", call.values)),
        ahead(ahead),
        activation_(call.norm.activation),
        guards_input_(call.norm.guards_input()),
        guards_neighbours_(call.norm.guards_neighbours()) {
    const Name& op = call.operation;
    if (op == kMoments) return;
    if (kIsAny) skip_ = call.optional_input<Out>("skip", call.values);
    if (op == kForward || op == kApply) {
      y_ = call.sink<Out>("y", run);
      return;
    }
    dy_ = call.input<Out>("dy", call.values);
    if (kIsAny && op != kInputGrad) dskip_ = call.optional_result<Out>("dskip", call.values);
    if (op != kSums && call.has("dx")) dx_ = call.sink<In>("dx", run);
    if (static_cast<const void*>(dx_.data) == dy_) dx_.streams = false;  // it has just been read
    if (dx_.data) dtotal_ = call.optional_input<In>("dtotal", call.values);
    if (op == kBackward) plan_to_keep_dz();
  }

  bool writes_y() const { return y_.data; }
  bool writes_dx() const { return dx_.data; }

  // These three take the vector at the cursor, `i` values after each array's start.
  template <class Cursor>
  void write_y(Cursor at, Index i, const K& k) const {
    at.prefetch(x + i, ahead);
    at.store(y_ + i, activate(z(at, i, k, centred(at, i, k))), ahead);
  }

  // dz and h, to be summed. Writes dskip on the way.
  template <Prefetching Prefetch = Prefetching::kBoth, class Cursor>
  Terms<T> dz_and_h(Cursor at, Index i, const K& k) const {
    at.prefetch(dy_ + i, ahead);
    if (Prefetch == Prefetching::kBoth) at.prefetch(x + i, ahead);
    const V d = centred(at, i, k), dz = this->dz(at, i, k, d);
    if constexpr (kIsAny) {
      if (SELDOM(dskip_)) at.store(dskip_ + i, dz);
    }
    return {at.inside(dz), at.inside(d * k.rstd)};
  }

  template <Prefetching Prefetch = Prefetching::kBoth, class Cursor>
  void write_dx(Cursor at, Index i, const K& k) const {
    at.prefetch(x + i, ahead);
    if (Prefetch == Prefetching::kBoth) at.prefetch(dy_ + i, ahead);
    const V d = centred(at, i, k);
    V flow = d * k.rstd * (k.rstd * k.mean_gh);  // through the statistics
    if (!kIsRms) flow += k.rstd * k.mean_g;
    if (kIsAny && SELDOM(k.has_padding)) flow = k.valid != 0 ? flow : V{};
    const V dz = kIsAny && SELDOM(keeps_dz_) ? at.load(dskip_ + i) : this->dz(at, i, k, d);
    V dx = unless_garbage(guards_input_, at.load(x + i), k, dz * (k.rstd * k.scale) - flow);
    if (SELDOM(dtotal_)) dx += at.load(dtotal_ + i);
    at.store(dx_ + i, dx, ahead);
  }

  const In* x;
  Index ahead;  // how many values to prefetch ahead

 private:
  // Where the first sweep stores dz exactly, the second need not read the skip or take an
  // exponential again. If dskip is not wanted, dx can hold it meanwhile.
  void plan_to_keep_dz() {
    constexpr bool kFullWidth = std::is_same_v<In, T> && std::is_same_v<Out, T>;
    if constexpr (kFullWidth) {
      const bool is_free = dx_.data != x && dx_.data != dtotal_;  // dy's buffer may be theirs too
      if (activation_ == Activation::kSilu && !dskip_ && is_free) {
        dskip_ = dx_.data;
        dx_.streams = false;
      }
    }
    keeps_dz_ = dskip_ && (kFullWidth || activation_ == Activation::kRelu);
  }

  // Where the policy guards an array, padding that is NaN, infinite or too large to square reads as
  // 0. In x it has no gradient.
  static V unless_garbage(bool is_guarded, V value, const K& k, V result) {
    if (!kIsAny || USUALLY(!k.has_padding) || !is_guarded) return result;
    const V squared = k.valid != 0 ? V{} : value * value;
    return squared < std::numeric_limits<T>::max() ? result : V{};
  }

  template <class Cursor>
  V centred(Cursor at, Index i, const K& k) const {
    const V value = at.load(x + i);
    return kIsRms ? value : unless_garbage(guards_input_, value, k, value) - k.mean;
  }

  template <class Cursor>
  V z(Cursor at, Index i, const K& k, V centred) const {
    const V scaled = centred * (k.rstd * k.scale), z = kIsRms ? scaled : scaled + k.bias;
    if (!kIsAny || USUALLY(!skip_)) return z;
    at.prefetch(skip_ + i, ahead);
    const V skip = at.load(skip_ + i);
    return z + unless_garbage(guards_neighbours_, skip, k, skip);
  }

  // An activation that these two switches lack is an error of the build. The hints keep ReLU's
  // case, which is cheap enough for a jump to show, in the straight line of the loop.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"
  Activation usually_relu() const {
    return Activation(__builtin_expect(long(activation_), long(Activation::kRelu)));
  }

  V activate(V z) const {
    if (!kIsAny) return z;
    switch (usually_relu()) {
      case Activation::kNone:
        return z;
      case Activation::kRelu:
        return V{} > z ? V{} : z;  // keeps NaN
      case Activation::kSilu:
        return z * sigmoid(z);
    }
    __builtin_unreachable();
  }

  template <class Cursor>
  V dz(Cursor at, Index i, const K& k, V centred) const {
    const V dy = at.load(dy_ + i);
    if (!kIsAny) return dy;
    switch (usually_relu()) {
      case Activation::kNone:
        return dy;
      case Activation::kRelu: {
        const V z = this->z(at, i, k, centred);
        return z > V{} ? dy : guards_neighbours_ ? z * 0 : V{};  // a layer's keeps NaN
      }
      case Activation::kSilu: {
        const V z = this->z(at, i, k, centred), gate = sigmoid(z);
        return dy * (gate * (1 + z * (1 - gate)));
      }
    }
    __builtin_unreachable();
  }
#pragma GCC diagnostic pop

  Activation activation_;
  bool guards_input_, guards_neighbours_;
  const Out *skip_ = nullptr, *dy_ = nullptr;
  const In* dtotal_ = nullptr;
  Sink<Out> y_{};
  Sink<In> dx_{};
  Out* dskip_ = nullptr;
  bool keeps_dz_ = false;
};

// Calls body(sweeps) with the sweeps that are compiled for this call. Only those of `kAny` take the
// further operands, so one that is forgotten here is left unused, and the call fails.
template <Kind Leanest = Kind::kPlain, class Body>
void with_sweeps(const Call& call, Index run, Index ahead, Body body) {
  const bool is_plain = call.norm.activation == Activation::kNone && !call.has("mask") &&
                        !call.has("skip") && !call.has("dskip");
  const bool is_rms = is_plain && !call.norm.center && !call.has("bias") && !call.has("dbias");
  call.with_types([&](auto x, auto y) {
    using In = decltype(x);
    using Out = decltype(y);
    if constexpr (kIsUsual<In>) {
      if constexpr (std::is_same_v<In, Out>) {
        if (is_rms) return body(Sweeps<In, Out, Leanest>(call, run, ahead));
      }
      if (is_plain) return body(Sweeps<In, Out, Kind::kPlain>(call, run, ahead));
    }
    body(Sweeps<In, Out, Kind::kAny>(call, run, ahead));
  });
}

}  // namespace jaxnorm
