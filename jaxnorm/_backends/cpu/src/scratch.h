// Working memory. XLA cannot see it, so each kernel keeps it small beside its input.
#pragma once

#include <new>

#include "simd.h"

namespace jaxnorm {

// Uninitialized arrays of one length, each on cache lines of its own.
template <class T>
class Scratch {
 public:
  Scratch(Index arrays, Index length) : stride_(round_up(length, ceil_div(kCacheLine, sizeof(T)))) {
    if (arrays == 0) return;
    // Aligned by hand, because an aligned `new` costs a small call more than its arithmetic does.
    memory_ = operator new(arrays * stride_ * sizeof(T) + kCacheLine);
    data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(memory_), kCacheLine));
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(memory_); }

  T* operator[](Index array) const { return data_ + array * stride_; }

 private:
  Index stride_;
  void* memory_ = nullptr;
  T* data_ = nullptr;
};

}  // namespace jaxnorm
