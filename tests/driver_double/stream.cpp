#include "stream.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "control.h"

namespace {
thread_local int depth = 0;
}  // namespace

bool double_is_running() { return depth != 0; }

namespace driver_double {

Running::Running() { ++depth; }

Running::~Running() { --depth; }

Clock::duration microseconds(double count) {
  return std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double, std::micro>(count));
}

bool is_known(const Marker& marker) {
  return marker.wait_for(Clock::duration::zero()) == std::future_status::ready;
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
  const bool instant = !effect;
  ++unfinished_;
  submit(instant, [this, duration, queued_at = Clock::now(), effect = std::move(effect)] {
    simulated_now_ = std::max(simulated_now_, queued_at) + duration;
    if (effect) {
      std::this_thread::sleep_until(simulated_now_);
      effect();
    }
    --unfinished_;
  });
}

void Stream::wait_for(const Marker& marker) {
  submit(is_known(marker),
         [this, marker] { simulated_now_ = std::max(simulated_now_, marker.get()); });
}

Marker Stream::mark() {
  auto reached = std::make_shared<std::promise<Clock::time_point>>();
  Marker marker = reached->get_future().share();
  submit(true, [this, reached] { reached->set_value(simulated_now_); });
  return marker;
}

void Stream::submit(bool instant, std::function<void()> operation) {
  const std::scoped_lock lock(mutex_);
  if (instant && operations_.empty()) {
    operation();
  } else {
    operations_.push_back(std::move(operation));
    changed_.notify_one();
  }
}

bool Stream::is_idle() {
  const std::scoped_lock lock(mutex_);
  return operations_.empty();
}

void Stream::work() {
  const Running running;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return closing_ || !operations_.empty(); });
    if (operations_.empty()) return;
    // It stays in the queue until it is done, so that nothing overtakes it.
    const auto operation = std::move(operations_.front());
    lock.unlock();
    operation();
    lock.lock();
    operations_.pop_front();
  }
}

}  // namespace driver_double
