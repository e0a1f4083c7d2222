#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "engine/work_list.h"

namespace hostadam {

/// Hands jobs to the process's background thread, which takes all that has gathered as one pass.
/// Any thread may call it. The background thread starts with the first job of any queue, and a
/// forked child does not inherit it.
class JobQueue {
 public:
  using Runner = std::function<StepSeconds(std::span<const Job>, const OnFinished&)>;

  JobQueue(Runner runner, void (*on_progress)());
  JobQueue(const JobQueue&) = delete;
  JobQueue& operator=(const JobQueue&) = delete;
  /// Finishes what is queued.
  ~JobQueue();

  Ticket push(std::vector<Job> jobs);
  void wait(Ticket ticket);

  [[nodiscard]] Ticket submitted() const { return submitted_; }
  [[nodiscard]] Ticket finished() const { return finished_; }
  [[nodiscard]] StepSeconds seconds() const;

 private:
  struct Shared;

  [[nodiscard]] bool is_inherited() const;
  /// Throws in a forked child, where the lock may be held for good.
  [[nodiscard]] Shared& shared() const;
  void throw_any_failure();
  void work();
  void run_pass(std::vector<Job> pass);

  Runner runner_;
  void (*on_progress_)();
  std::atomic<Ticket> submitted_ = 0;
  std::atomic<Ticket> finished_ = 0;
  std::atomic<pid_t> started_by_ = 0;
  std::unique_ptr<Shared> shared_;
};

}  // namespace hostadam
