#include "cpu/core/threads.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

namespace jaxnorm::cpu {
namespace {

// The register that controls this thread's floating point, and its bits that flush subnormals.
#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t float_control() { return _mm_getcsr(); }
void set_float_control(uint64_t bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t float_control() {
  uint64_t bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_control(uint64_t bits) { asm volatile("msr fpcr, %0" ::"r"(bits)); }
#else  // XLA flushes on no other processor.
constexpr uint64_t kFlushBits = 0;
uint64_t float_control() { return 0; }
void set_float_control(uint64_t) {}
#endif

// Each worker starts on its own run of neighbouring tasks, so that what one task prefetches is what
// the same core needs next. It then helps with the other runs.
//
// Shared, because a helper may start after the loop has ended. It then finds no task, and so never
// touches `run`.
struct Loop {
  struct alignas(64) Cursor {
    std::atomic<int64_t> next;
  };

  Loop(int64_t tasks, int64_t workers, const std::function<void(int64_t)>& run)
      : tasks(tasks), workers(workers), run(&run), cursors(workers) {
    for (int64_t worker = 0; worker < workers; ++worker) cursors[worker].next = start_of(worker);
  }

  int64_t start_of(int64_t worker) const { return tasks * worker / workers; }

  void work(int64_t worker) {
    for (int64_t turn = 0; turn < workers; ++turn) {
      const int64_t owner = (worker + turn) % workers, end = start_of(owner + 1);
      std::atomic<int64_t>& next = cursors[owner].next;
      for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < end;) {
        (*run)(task);
        if (done.fetch_add(1, std::memory_order_acq_rel) + 1 == tasks) done.notify_one();
      }
    }
  }

  const int64_t tasks;
  const int64_t workers;
  const std::function<void(int64_t)>* const run;
  std::vector<Cursor> cursors;
  std::atomic<int64_t> done{0};
};

}  // namespace

// The caller works too, and waits only for tasks that are running. So a pool whose threads are all
// inside other calls cannot deadlock.
void Threads::for_each(int64_t tasks, const std::function<void(int64_t)>& task) const {
  const std::function<void(int64_t)> unflushed = [&task](int64_t index) {
    const uint64_t usual = float_control();
    set_float_control(usual & ~kFlushBits);
    task(index);
    set_float_control(usual);
  };
  const auto& run = keeps_subnormals_ ? unflushed : task;
  if (tasks == 1) return run(0);
  const int64_t workers = std::max<int64_t>(1, std::min(count_, tasks));
  const auto loop = std::make_shared<Loop>(tasks, workers, run);
  for (int64_t helper = 1; helper < workers; ++helper) {
    schedule_([loop, helper] { loop->work(helper); });
  }
  loop->work(0);
  for (int64_t done; (done = loop->done.load(std::memory_order_acquire)) < tasks;) {
    loop->done.wait(done, std::memory_order_acquire);
  }
}

}  // namespace jaxnorm::cpu
