#include "host/background_thread.h"

#include <chrono>
#include <utility>

namespace hostadam {

BackgroundThread::BackgroundThread() : thread_(&BackgroundThread::work, this) {}

BackgroundThread::~BackgroundThread() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void BackgroundThread::post(std::move_only_function<void()> task) {
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    has_tasks_ = true;
  }
  changed_.notify_one();
}

/// During backward, tasks come in quick succession. Waking a thread that sleeps would cost their
/// poster, which launches the GPU's work, more than all the rest of a submission.
void BackgroundThread::linger() const {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::microseconds(200);
  while (!has_tasks_ && Clock::now() < end) std::this_thread::yield();
}

void BackgroundThread::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return closing_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    has_tasks_ = !tasks_.empty();
    lock.unlock();
    task();
    linger();
    lock.lock();
  }
}

}  // namespace hostadam
