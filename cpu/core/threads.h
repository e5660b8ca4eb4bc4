// A parallel loop on borrowed threads.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxnorm::cpu {

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Threads(int64_t count, Schedule schedule) : count_(count), schedule_(std::move(schedule)) {}

  // Returns when `run` has been called for each task below `tasks`. It must not throw.
  void for_each(int64_t tasks, const std::function<void(int64_t)>& run) const;

 private:
  int64_t count_;
  Schedule schedule_;
};

}  // namespace jaxnorm::cpu
