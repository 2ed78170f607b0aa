// One call from XLA: named buffers, sizes and options. Kernels see nothing else of XLA.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "pairs.h"
#include "threads.h"

namespace jaxnorm {

enum class Dtype { kOther, kFloat16, kBFloat16, kFloat32, kFloat64 };

template <class T>
constexpr Dtype kDtype = std::is_same_v<T, Float16>                    ? Dtype::kFloat16
                         : std::is_same_v<T, BFloat16> || kIsPaired<T> ? Dtype::kBFloat16
                         : std::is_same_v<T, float>                    ? Dtype::kFloat32
                                                                       : Dtype::kFloat64;

inline void require(bool condition, std::string_view subject, const char* complaint) {
  if (!condition) throw std::invalid_argument(std::string(subject) + " " + complaint);
}

struct Buffer {
  std::string_view name;
  void* data;
  Dtype dtype;
  Index size;
  bool is_result;
};

// A scale or a bias: one for each problem of a batch, or one for all.
template <class T>
struct Parameter {
  const T* data;
  Index stride;

  const T* operator[](Index problem) const { return data + problem * stride; }
};

// A call whose large buffers add up to this much would flush a typical last-level cache anyway.
constexpr Index kStreamingBytes = 18 << 20;

struct Call {
  std::vector<Buffer> buffers;
  std::vector<Index> sizes;  // the kernel's view of x
  std::vector<double> options;
  Threads threads;

  const Buffer* find(std::string_view name) const {
    for (const Buffer& buffer : buffers) {
      if (buffer.name == name) return &buffer;
    }
    return nullptr;
  }

  bool has(std::string_view name) const { return find(name); }

  const Buffer& get(std::string_view name) const {
    require(has(name), name, "is missing");
    return *find(name);
  }

  // The data of a buffer, checked. T is const for one that is only read.
  template <class T>
  T* data(std::string_view name, Index size) const {
    const Buffer& buffer = get(name);
    require(buffer.dtype == kDtype<std::remove_const_t<T>>, name, "has the wrong dtype");
    require(buffer.size == size, name, "has the wrong size");
    require(buffer.is_result || std::is_const_v<T>, name, "is not a result");
    return static_cast<T*>(buffer.data);
  }

  template <class T>
  T* optional(std::string_view name, Index size) const {
    return has(name) ? data<T>(name, size) : nullptr;
  }

  // A result of the size of x, written in runs whose starts and lengths are multiples of `run`.
  template <class T>
  Sink<T> sink(std::string_view name, Index run) const {
    const Index size = get("x").size;
    T* const start = data<T>(name, size);
    Index traffic = 0;
    for (const Buffer& buffer : buffers) traffic += buffer.size == size ? size * sizeof(T) : 0;
    const bool aligned = (reinterpret_cast<uintptr_t>(start) | run * sizeof(T)) % 64 == 0;
    return {start, aligned && traffic >= kStreamingBytes};
  }

  template <class T>
  Parameter<T> parameter(std::string_view name, Index problems, Index size) const {
    if (get(name).size == size) return {data<const T>(name, size), 0};
    return {data<const T>(name, problems * size), size};
  }

  // Calls body(In{}, Out{}) with the stored types of x and of y, or of dy.
  template <class Body>
  void with_types(Body body) const {
    const Dtype in = get("x").dtype, out = get(has("y") ? "y" : has("dy") ? "dy" : "x").dtype;
    const auto attempt = [&](auto x, auto y) {
      const bool match = in == kDtype<decltype(x)> && out == kDtype<decltype(y)>;
      if (match) body(x, y);
      return match;
    };
    require(attempt(float{}, float{}) || attempt(double{}, double{}) ||
                attempt(BFloat16{}, BFloat16{}) || attempt(Float16{}, Float16{}) ||
                attempt(BFloat16{}, float{}) || attempt(float{}, BFloat16{}),
            "x and y", "have an unsupported pair of dtypes");
  }

  // The same for a kernel that can take bfloat16 in pairs, if runs of `run` values allow that.
  template <class Body>
  void with_types(Index run, Body body) const {
    with_types([&](auto x, auto y) {
      if constexpr (kDtype<decltype(x)> == Dtype::kBFloat16 && sizeof x == sizeof y) {
        if (run % kPair == 0) return body(PairedBFloat16{}, PairedBFloat16{});
      }
      body(x, y);
    });
  }
};

// The options of every kernel but LRN's.
struct NormOptions {
  enum Activation { kIdentity, kRelu, kSilu };

  explicit NormOptions(const Call& call)
      : epsilon(call.options.at(0)),
        center(call.options.at(1) != 0),
        activation(call.options.at(2) == 1   ? kRelu
                   : call.options.at(2) == 2 ? kSilu
                                             : kIdentity) {}

  template <class T>
  T inverse_deviation(T var) const {
    return 1 / std::sqrt(var + T(epsilon));
  }

  double epsilon;
  bool center;
  Activation activation;
};

// Each runs the backward pass if the call has a dy, and otherwise the forward pass.
void run_rows(const Call& call);
void run_columns(const Call& call);
void run_channels(const Call& call);
void run_lrn(const Call& call);

}  // namespace jaxnorm
