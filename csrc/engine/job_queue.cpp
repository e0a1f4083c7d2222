#include "engine/job_queue.h"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <exception>
#include <iterator>
#include <mutex>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include "host/background_thread.h"
#include "host/process_wide.h"
#include "hostadam/errors.h"

namespace hostadam {

struct JobQueue::Shared {
  std::mutex mutex;
  std::condition_variable progressed;
  std::vector<Job> waiting;
  std::exception_ptr failure;
  StepSeconds seconds;
  /// Whether work() has been posted and has yet to return.
  bool is_posted = false;
  std::shared_ptr<BackgroundThread> thread;
};

JobQueue::JobQueue(Runner runner, void (*on_progress)())
    : runner_(std::move(runner)), on_progress_(on_progress), shared_(std::make_unique<Shared>()) {}

JobQueue::~JobQueue() {
  if (is_inherited()) {
    std::ignore = shared_.release();
  } else {
    std::unique_lock lock(shared_->mutex);
    shared_->progressed.wait(lock, [this] { return !shared_->is_posted; });
  }
}

bool JobQueue::is_inherited() const { return started_by_ != 0 && started_by_ != getpid(); }

JobQueue::Shared& JobQueue::shared() const {
  if (is_inherited()) {
    throw std::runtime_error("a forked child cannot use its parent's background work");
  }
  return *shared_;
}

Ticket JobQueue::push(std::vector<Job> jobs) {
  Shared& state = shared();
  const std::scoped_lock lock(state.mutex);
  throw_any_failure();
  if (!state.thread) {
    state.thread = process_wide<BackgroundThread>();
    started_by_ = getpid();
  }
  if (!state.is_posted) {
    state.thread->post([this] { work(); });
    state.is_posted = true;
  }
  state.waiting.insert(state.waiting.end(), std::make_move_iterator(jobs.begin()),
                       std::make_move_iterator(jobs.end()));
  return submitted_ += jobs.size();
}

void JobQueue::wait(Ticket ticket) {
  if (ticket > submitted_) {
    throw std::invalid_argument("ticket " + std::to_string(ticket) + " has not been issued");
  }
  if (ticket <= finished_) return;
  Shared& state = shared();
  std::unique_lock lock(state.mutex);
  state.progressed.wait(lock, [&] { return ticket <= finished_ || state.failure; });
  throw_any_failure();
}

StepSeconds JobQueue::seconds() const {
  const std::scoped_lock lock(shared().mutex);
  return shared_->seconds;
}

void JobQueue::throw_any_failure() {
  if (!shared_->failure) return;
  shared_->waiting.clear();
  finished_ = submitted_.load();
  shared_->progressed.notify_all();
  try {
    std::rethrow_exception(std::exchange(shared_->failure, nullptr));
  } catch (const PartialStep&) {
    throw;
  } catch (const std::exception& error) {
    // Even if nothing was written: the caller has moved on, and the gradients are gone.
    throw PartialStep(std::string("the step failed in the background: ") + error.what());
  }
}

void JobQueue::work() {
  Shared& state = *shared_;
  std::unique_lock lock(state.mutex);
  while (!state.waiting.empty() && !state.failure) {
    try {
      // A pass either fills offloaded arrays or reads them.
      const bool offloads = state.waiting.front().offloads();
      const auto end = std::ranges::find(state.waiting, !offloads, &Job::offloads);
      std::vector<Job> pass(std::make_move_iterator(state.waiting.begin()),
                            std::make_move_iterator(end));
      state.waiting.erase(state.waiting.begin(), end);
      lock.unlock();
      run_pass(std::move(pass));
      lock.lock();
    } catch (const std::exception&) {
      if (!lock) lock.lock();
      state.failure = std::current_exception();
    }
  }
  state.is_posted = false;
  state.progressed.notify_all();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): frees the fences outside the lock
void JobQueue::run_pass(std::vector<Job> pass) {
  const Ticket before = finished_;
  const auto publish = [&](std::size_t count, const StepSeconds& seconds) {
    {
      const std::scoped_lock lock(shared_->mutex);
      finished_ = before + count;
      shared_->seconds += seconds;
    }
    shared_->progressed.notify_all();
    if (on_progress_ != nullptr) on_progress_();
  };

  std::vector<bool> is_done(pass.size());
  std::size_t done = 0;
  const StepSeconds seconds = runner_(pass, [&](const Job& job) {
    is_done[static_cast<std::size_t>(&job - pass.data())] = true;
    // The last ticket waits for the runner to return, so that step() may then use the pipeline.
    while (done + 1 < pass.size() && is_done[done]) ++done;
    publish(done, {});
  });
  publish(pass.size(), seconds);
}

}  // namespace hostadam
