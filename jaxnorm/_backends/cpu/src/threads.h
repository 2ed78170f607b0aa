// Parallel loops on XLA's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "simd.h"

namespace jaxnorm {

struct Threads {
  Index count;  // the calling thread included
  std::function<void(std::function<void()>)> schedule;

  Index workers(Index tasks) const { return std::min(count, tasks); }

  // Calls body(task, worker) for every task, with worker < workers(tasks). It must not throw.
  //
  // The caller works too, and waits only for tasks that another thread has begun. So a busy pool
  // cannot deadlock it, and a helper that wakes late costs nothing.
  void run(Index tasks, const std::function<void(Index, Index)>& body) const {
    struct Progress {
      std::atomic<Index> claimed{0}, finished{0};
    };
    const auto progress = std::make_shared<Progress>();
    const auto work = [progress, tasks, body = &body](Index worker) {
      for (Index task; (task = progress->claimed++) < tasks; ++progress->finished) {
        (*body)(task, worker);
#ifdef __AVX2__
        _mm_sfence();  // streaming stores are not ordered by the counter
#endif
      }
    };
    for (Index worker = 1; worker < workers(tasks); ++worker) {
      schedule([work, worker] { work(worker); });
    }
    work(0);
    while (progress->finished < tasks) std::this_thread::yield();
  }
};

// Uninitialized arrays of one length, each on cache lines of its own.
template <class T>
class Scratch {
 public:
  Scratch(Index arrays, Index length)
      : stride_(round_up(length, kLine / sizeof(T))),
        data_(static_cast<T*>(operator new(arrays * stride_ * sizeof(T), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(data_, kAlignment); }

  T* operator[](Index array) const { return data_ + array * stride_; }

 private:
  static constexpr Index kLine = 64;
  static constexpr std::align_val_t kAlignment{kLine};
  Index stride_;
  T* data_;
};

}  // namespace jaxnorm
