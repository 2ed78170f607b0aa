// Working memory. XLA cannot see it, so each kernel keeps it small beside its input.
#pragma once

#include <memory>

#include "simd.h"

namespace jaxnorm {

// Uninitialized arrays of one length, each on cache lines of its own.
template <class T>
class Scratch {
 public:
  // Aligned by hand, because an aligned `new` costs a small call more than its arithmetic does.
  Scratch(Index arrays, Index length)
      : stride_(round_up(length, ceil_div(kCacheLine, sizeof(T)))),
        memory_(arrays ? new char[arrays * stride_ * sizeof(T) + kCacheLine] : nullptr),
        data_(reinterpret_cast<T*>(round_up(intptr_t(memory_.get()), kCacheLine))) {}

  T* operator[](Index array) const { return data_ + array * stride_; }

 private:
  Index stride_;
  std::unique_ptr<char[]> memory_;
  T* data_;
};

}  // namespace jaxnorm
