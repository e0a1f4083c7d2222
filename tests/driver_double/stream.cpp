#include "stream.h"

#include <sys/prctl.h>

#include <algorithm>
#include <memory>
#include <utility>

namespace driver_double {

Clock::duration microseconds(double count) {
  return std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double, std::micro>(count));
}

Stream::Stream() : worker_([this] { work(); }) {}

Stream::~Stream() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_one();
  worker_.join();
}

void Stream::run(Clock::duration duration, std::function<void()> effect) {
  const std::scoped_lock lock(mutex_);
  ++unfinished_copies_;
  // With no effect there is nothing to see before the next marker, which wakes the worker.
  if (effect) changed_.notify_one();
  operations_.emplace_back([this, duration, queued_at = Clock::now(), effect = std::move(effect)] {
    simulated_now_ = std::max(simulated_now_, queued_at) + duration;
    if (effect) {
      std::this_thread::sleep_until(simulated_now_);
      effect();
    }
    const std::scoped_lock done(mutex_);
    --unfinished_copies_;
  });
}

void Stream::wait_for(Marker marker) {
  const std::scoped_lock lock(mutex_);
  operations_.emplace_back([this, marker = std::move(marker)] {
    simulated_now_ = std::max(simulated_now_, marker.get());
  });
}

Marker Stream::mark() {
  auto reached = std::make_shared<std::promise<Clock::time_point>>();
  Marker marker = reached->get_future().share();
  push([this, reached] {
    std::this_thread::sleep_until(simulated_now_);
    reached->set_value(simulated_now_);
  });
  return marker;
}

std::size_t Stream::queued() {
  const std::scoped_lock lock(mutex_);
  return unfinished_copies_;
}

void Stream::push(std::function<void()> operation) {
  {
    const std::scoped_lock lock(mutex_);
    operations_.push_back(std::move(operation));
  }
  changed_.notify_one();
}

void Stream::work() {
  prctl(PR_SET_TIMERSLACK, 1);
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return closing_ || !operations_.empty(); });
    if (operations_.empty()) return;
    const auto operation = std::move(operations_.front());
    operations_.pop_front();
    lock.unlock();
    operation();
    lock.lock();
  }
}

}  // namespace driver_double
