#include "cpu/core/threads.h"

#include <algorithm>
#include <atomic>
#include <memory>

namespace jaxnorm::cpu {
namespace {

// Shared, because a helper may start after the loop has ended. It then finds no task, and so never
// touches `run`.
struct Loop {
  Loop(int64_t tasks, const std::function<void(int64_t)>& run) : tasks(tasks), run(&run) {}

  void work() {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      (*run)(task);
      if (done.fetch_add(1, std::memory_order_acq_rel) + 1 == tasks) done.notify_one();
    }
  }

  const int64_t tasks;
  const std::function<void(int64_t)>* const run;
  std::atomic<int64_t> next{0};
  std::atomic<int64_t> done{0};
};

}  // namespace

// The caller works too, and waits only for tasks that are running. So a pool whose threads are all
// inside other calls cannot deadlock.
void Threads::for_each(int64_t tasks, const std::function<void(int64_t)>& run) const {
  if (tasks == 1) return run(0);
  const auto loop = std::make_shared<Loop>(tasks, run);
  for (int64_t helper = 1; helper < std::min(count_, tasks); ++helper) {
    schedule_([loop] { loop->work(); });
  }
  loop->work();
  for (int64_t done; (done = loop->done.load(std::memory_order_acquire)) < tasks;) {
    loop->done.wait(done, std::memory_order_acquire);
  }
}

}  // namespace jaxnorm::cpu
