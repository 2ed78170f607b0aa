// Parallel loops on XLA's threads.
#pragma once

#include <algorithm>
#include <functional>
#include <initializer_list>

#include "simd.h"

namespace jaxnorm {

// A loop that calls body(task, worker) for each task. It only borrows the body, which must not
// throw.
struct Phase {
  Phase() = default;
  template <class Body>
  Phase(Index tasks, const Body& body) : tasks(tasks), body(std::cref(body)) {}

  Index tasks = 0;
  std::function<void(Index, Index)> body;
};

struct Threads {
  Index count;  // the calling thread included
  std::function<void(std::function<void()>)> schedule;

  Index workers(Index tasks) const { return std::min(count, tasks); }

  // Runs the phases one after another, and wakes the helpers only once. A worker's number is less
  // than workers(the most tasks that a phase has).
  //
  // The caller works too, and waits only for tasks that another thread has begun. So a busy pool
  // cannot deadlock it, and a helper that wakes late or not at all costs nothing.
  void run(std::initializer_list<Phase> phases) const;

  template <class Body>
  void run(Index tasks, const Body& body) const {
    run({Phase(tasks, body)});
  }
};

}  // namespace jaxnorm
