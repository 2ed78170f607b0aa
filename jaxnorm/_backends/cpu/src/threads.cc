#include "threads.h"

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "isa.h"

namespace jaxnorm {
namespace {

// A wait this long is for a thread that lost its core, so the waiter gives up its own.
constexpr int kSpinsBeforeYield = 2000;

struct alignas(kCacheLine) Counter {
  std::atomic<Index> value{0};
};

// It outlives the call if a helper wakes late. That helper finds no task, and so no body.
class Team {
 public:
  Team(std::initializer_list<Phase> phases, Index workers)
      : phases_(phases), workers_(workers), counters_(phases.size() * (workers + 1)) {}

  void work(Index worker) {
    for (size_t phase = 0; phase < phases_.size(); ++phase) {
      Index done = 0;
      for (Index i = 0; i < workers_; ++i)
        done += take_share(phase, (worker + i) % workers_, worker);
      isa::finish_streaming();
      finished(phase) += done;
      if (worker == 0 || phase + 1 < phases_.size()) wait_for(phase);
    }
  }

 private:
  // Each worker owns a run of tasks, so it meets the same data in every phase. When it is through
  // with those, it helps the others.
  Index take_share(size_t phase, Index owner, Index worker) {
    const Phase& loop = phases_[phase];
    const Index begin = ceil_div(loop.tasks * owner, workers_);
    const Index end = ceil_div(loop.tasks * (owner + 1), workers_);
    Index done = 0;
    for (Index i; (i = claimed(phase, owner)++) < end - begin; ++done) {
      loop(loop.is_reversed ? end - 1 - i : begin + i, worker);
    }
    return done;
  }

  void wait_for(size_t phase) {
    for (int spins = 0; finished(phase) < phases_[phase].tasks;) {
      spins < kSpinsBeforeYield ? (++spins, isa::relax()) : std::this_thread::yield();
    }
  }

  std::atomic<Index>& claimed(size_t phase, Index owner) {
    return counters_[phase * (workers_ + 1) + owner].value;
  }
  std::atomic<Index>& finished(size_t phase) { return claimed(phase, workers_); }

  const std::vector<Phase> phases_;
  const Index workers_;
  std::vector<Counter> counters_;
};

}  // namespace

void Threads::run(std::initializer_list<Phase> phases) const {
  Index most = 0;
  for (const Phase& phase : phases) most = std::max(most, phase.tasks);
  if (workers(most) <= 1) {
    for (const Phase& phase : phases) {
      for (Index i = 0; i < phase.tasks; ++i) phase(phase.is_reversed ? phase.tasks - 1 - i : i, 0);
    }
    return isa::finish_streaming();
  }
  const auto team = std::make_shared<Team>(phases, workers(most));
  try {
    for (Index worker = 1; worker < workers(most); ++worker) {
      schedule([team, worker] { team->work(worker); });
    }
  } catch (...) {
    // An earlier helper may be using the bodies, so this must not unwind. Fewer threads will do.
  }
  team->work(0);
}

}  // namespace jaxnorm
