#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace driver_double {

using Clock = std::chrono::steady_clock;
/// A point in a stream. Its value, once known, is the time at which the stream passes it.
using Marker = std::shared_future<Clock::time_point>;

Clock::duration microseconds(double count);
bool is_known(const Marker& marker);

/// Marks this thread as being within the double, for double_is_running().
struct Running {
  Running();
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running();
};

/// A worker thread that runs operations in order. It keeps a simulated clock, so that waking late
/// does not make the link slower.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  /// Finishes what is queued.
  ~Stream();

  /// `effect`, if any, happens at the end of `duration`.
  void run(Clock::duration duration, std::function<void()> effect);
  void wait_for(const Marker& marker);
  Marker mark();
  [[nodiscard]] bool is_idle();
  [[nodiscard]] std::size_t queued() const { return unfinished_; }

 private:
  /// An idle stream leaves an `instant` operation to its caller. When copies move no bytes, the
  /// worker thus never wakes, and takes no core from the update.
  void submit(bool instant, std::function<void()> operation);
  void work();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> operations_;
  std::atomic<std::size_t> unfinished_ = 0;
  bool closing_ = false;
  Clock::time_point simulated_now_;
  std::thread worker_;
};

}  // namespace driver_double
