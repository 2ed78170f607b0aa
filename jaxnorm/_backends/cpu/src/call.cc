#include "call.h"

#include <stdexcept>
#include <string>

#include "pages.h"

namespace jaxnorm {

// A call whose large buffers add up to this much would flush a typical last-level cache anyway.
constexpr Index kStreamingBytes = 18 << 20;
// Below this they are in the second-level caches, and prefetching a result only adds work.
constexpr Index kPrefetchingBytes = 4 << 20;

void fail(std::string_view subject, const char* complaint) {
  throw std::invalid_argument(std::string(subject) + " " + complaint);
}

void Call::add(const Buffer& buffer) {
  require(buffer_count_ < buffers_.size(), buffer.name.text, "is one buffer too many");
  buffers_[buffer_count_++] = buffer;
}

const Buffer& Call::get(const Name& name) const {
  const Buffer* const buffer = find(name);
  require(buffer, name.text, "is missing");
  return *buffer;
}

void* Call::take(const Name& name, Dtype dtype, Index size, bool is_result) const {
  const Buffer& buffer = get(name);
  require(buffer.is_result == is_result, name.text,
          is_result ? "is not a result" : "is not an operand");
  require(buffer.dtype == dtype, name.text, "has the wrong dtype");
  require(buffer.size == size, name.text, "has the wrong size");
  buffer.is_used = true;
  return buffer.data;
}

void Call::require_operation(std::initializer_list<Operation> known) const {
  require(std::find(known.begin(), known.end(), operation) != known.end(), "the operation",
          "is not one of this kernel's");
}

void Call::require_all_used() const {
  for (size_t i = 0; i < buffer_count_; ++i) {
    require(buffers_[i].is_used, buffers_[i].name.text, "is a buffer that the kernel did not use");
  }
}

void Call::claim_result_pages() const {
  for (size_t i = 0; i < buffer_count_; ++i) {
    const Buffer& buffer = buffers_[i];
    if (buffer.is_result) claim_pages(buffer.data, buffer.size * bytes_of(buffer.dtype), threads);
  }
}

Stores Call::choose_stores(const void* start, Index run, Index value_bytes) const {
  Index traffic = 0;
  for (size_t i = 0; i < buffer_count_; ++i) {
    traffic += buffers_[i].size == values ? values * value_bytes : 0;
  }
  const bool aligned = (reinterpret_cast<uintptr_t>(start) | run * value_bytes) % kCacheLine == 0;
  if (aligned && traffic >= kStreamingBytes && isa::streams_quickly()) return Stores::kStreaming;
  return traffic >= kPrefetchingBytes ? Stores::kPrefetched : Stores::kPlain;
}

}  // namespace jaxnorm
