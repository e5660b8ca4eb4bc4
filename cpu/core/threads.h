// A parallel loop on borrowed threads.
#pragma once

#include <cstdint>
#include <functional>

namespace jaxnorm::cpu {

class Threads {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Threads(int64_t count, Schedule schedule) : count_(count), schedule_(std::move(schedule)) {}

  // Returns when `task` has been called for each index below `tasks`. It must not throw.
  void for_each(int64_t tasks, const std::function<void(int64_t)>& task) const;

  // XLA's threads flush subnormal numbers to zero. Tasks of the result do not: the reciprocal of a
  // value near the largest is subnormal. Some processors take far longer over such numbers.
  Threads keeping_subnormals(bool keeps = true) const {
    Threads threads = *this;
    threads.keeps_subnormals_ = keeps;
    return threads;
  }

 private:
  int64_t count_;
  Schedule schedule_;
  bool keeps_subnormals_ = false;
};

}  // namespace jaxnorm::cpu
