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
class Team : public std::enable_shared_from_this<Team> {
 public:
  Team(const Threads& threads, std::initializer_list<Phase> phases, Index workers)
      : threads_(threads),
        phases_(phases),
        workers_(workers),
        counters_(phases.size() * (workers + 1)) {}

  void work(Index worker) {
    bool has_woken = false;
    for (size_t phase = 0; phase < phases_.size(); ++phase) {
      Index done = 0;
      for (Index i = 0; i < workers_; ++i)
        done += take_share(phase, (worker + i) % workers_, worker, has_woken);
      isa::finish_streaming();
      finished(phase) += done;
      if (worker == 0 || phase + 1 < phases_.size()) wait_for(phase);
    }
  }

 private:
  // Each worker owns a run of tasks, so it meets the same data in every phase. When it is through
  // with those, it helps the others.
  Index take_share(size_t phase, Index owner, Index worker, bool& has_woken) {
    const Index begin = start(phase, owner), end = start(phase, owner + 1);
    Index done = 0;
    for (Index i; (i = claimed(phase, owner)++) < end - begin; ++done) {
      if (!has_woken) wake_helpers(phase, worker);
      has_woken = true;
      phases_[phase].body(begin + i, worker);
    }
    return done;
  }

  // Each worker wakes two more, so the team grows as a tree, and stops growing when the work runs
  // out. The worker holds a task meanwhile, so the call cannot return and `threads_` is valid.
  void wake_helpers(size_t phase, Index worker) {
    for (Index helper = 2 * worker + 1; helper < std::min(2 * worker + 3, workers_); ++helper) {
      if (start(phase, helper) + claimed(phase, helper) > start(phase, helper + 1)) continue;
      try {
        threads_.schedule([team = shared_from_this(), helper] { team->work(helper); });
      } catch (...) {
        // Others may be using the bodies, so this must not unwind. Fewer threads will do.
      }
    }
  }

  Index start(size_t phase, Index owner) const {
    return ceil_div(phases_[phase].tasks * owner, workers_);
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

  const Threads& threads_;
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
      for (Index i = 0; i < phase.tasks; ++i) phase.body(i, 0);
    }
    return isa::finish_streaming();
  }
  std::make_shared<Team>(*this, phases, workers(most))->work(0);
}

}  // namespace jaxnorm
