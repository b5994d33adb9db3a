// Hands out a team's tasks, step by step, to its threads. The tasks of one step are
// independent, and none starts before the step before has ended.
#pragma once

#include <atomic>
#include <thread>

#include "../threads.h"
#include "simd.h"

namespace bconv::BCONV_ISA {

// Counts the tasks that one team has taken and finished.
struct alignas(2 * kCacheLine) Queue {
  std::atomic<Index> taken{0}, done{0};
};

// One thread's way through a queue. Every thread names the same steps, from the first one on.
class Worker {
 public:
  // If `members` is over 1, exactly those threads work on the queue. Otherwise any may come.
  Worker(Queue& queue, Index member, Index members)
      : queue_(queue), member_(member), members_(members), ticket_(queue.taken++) {}

  // Each task goes to the thread that asks first.
  template <class Run>
  void run_dynamic(Index tasks, Run&& run) {
    for (; ticket_ < handed_out_ + tasks; ticket_ = queue_.taken++) {
      wait_for_earlier_steps();
      run(ticket_ - handed_out_);
      finish(1);
    }
    handed_out_ += tasks;
    earlier_ += tasks;
  }

  // A member gets the same tasks in every round, and so finds their data in its own caches.
  template <class Run>
  void run_static(Index tasks, Run&& run) {
    if (members_ <= 1) return run_dynamic(tasks, run);
    const Share mine(tasks, member_, members_);
    wait_for_earlier_steps();
    for (Index task = mine.first; task < mine.end; ++task) run(task);
    finish(mine.end - mine.first);
    earlier_ += tasks;
  }

 private:
  void wait_for_earlier_steps() const {
    for (Index tries = 0; queue_.done.load() < earlier_; ++tries) {
      // The thread that is awaited may need this core.
      if (tries > kSpins) std::this_thread::yield();
    }
  }

  void finish(Index tasks) {
    finish_streams();
    queue_.done += tasks;
  }

  static constexpr Index kSpins = 20000;
  Queue& queue_;
  const Index member_, members_;
  Index ticket_, handed_out_ = 0, earlier_ = 0;
};

}  // namespace bconv::BCONV_ISA
