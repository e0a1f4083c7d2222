#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace hostadam {

/// A thread that runs tasks in the order in which they were posted. A task must not throw.
class BackgroundThread {
 public:
  BackgroundThread();
  BackgroundThread(const BackgroundThread&) = delete;
  BackgroundThread& operator=(const BackgroundThread&) = delete;
  /// Finishes what was posted.
  ~BackgroundThread();

  void post(std::move_only_function<void()> task);

 private:
  void work();
  void linger() const;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::move_only_function<void()>> tasks_;
  /// The mutex guards its changes, and linger() reads it without.
  std::atomic<bool> has_tasks_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace hostadam
