#include "host/thread_team.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_scheduler_observer.h>
#include <sched.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

namespace hostadam {
namespace {

bool tbb_is_usable() {
  static const pid_t first_user = getpid();
  return getpid() == first_user;
}

/// glibc has gettid() only from 2.30, and wheels are built for 2.28.
pid_t thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

}  // namespace

/// Workers belong to the whole process, so each gets its own affinity back as it leaves.
class ThreadTeam::Binder : public tbb::task_scheduler_observer {
 public:
  Binder(tbb::task_arena& arena, const std::vector<int>& cpus) : task_scheduler_observer(arena) {
    for (const int cpu : cpus) CPU_SET_S(cpu, sizeof(Mask), ours_.data());
    observe(true);
  }
  Binder(const Binder&) = delete;
  Binder& operator=(const Binder&) = delete;
  /// A worker that is still looking for work would never be told to leave.
  ~Binder() override {
    observe(false);
    for (const auto& [thread, own] : bound_) sched_setaffinity(thread, sizeof(Mask), own.data());
  }

  void on_scheduler_entry(bool is_worker) override {
    Mask own{};
    if (!is_worker || sched_getaffinity(0, sizeof(Mask), own.data()) != 0) return;
    try {
      const std::scoped_lock lock(mutex_);
      bound_.emplace(thread_id(), own);
    } catch (const std::bad_alloc&) {
      return;  // An observer must not throw, and an unbound worker does no harm.
    }
    sched_setaffinity(0, sizeof(Mask), ours_.data());
  }

  void on_scheduler_exit(bool /*is_worker*/) override {
    std::unique_lock lock(mutex_);
    const auto own = bound_.extract(thread_id());
    lock.unlock();
    if (own) sched_setaffinity(0, sizeof(Mask), own.mapped().data());
  }

 private:
  using Mask = std::array<cpu_set_t, 8>;  // The 8,192 CPUs that Linux supports.

  Mask ours_{};
  std::mutex mutex_;
  std::map<pid_t, Mask> bound_;
};

ThreadTeam::ThreadTeam(int most_threads, std::vector<int> cpus)
    : most_threads_(most_threads), cpus_(std::move(cpus)) {
  if (most_threads < 0) {
    throw std::invalid_argument("num_threads is " + std::to_string(most_threads));
  }
}

ThreadTeam::~ThreadTeam() {
  if (arena_ && !tbb_is_usable()) std::ignore = std::pair(arena_.release(), binder_.release());
}

int ThreadTeam::size() const {
  if (most_threads_ == 1 || !tbb_is_usable()) return 1;
  const auto limit = static_cast<int>(
      tbb::global_control::active_value(tbb::global_control::max_allowed_parallelism));
  return most_threads_ == 0 ? limit : std::min(most_threads_, limit);
}

tbb::task_arena* ThreadTeam::started_arena() {
  if (most_threads_ == 1 || !tbb_is_usable()) return nullptr;
  const std::scoped_lock lock(starting_);
  if (!arena_ && size() > 1) {
    arena_ = std::make_unique<tbb::task_arena>(size());
    if (!cpus_.empty()) binder_ = std::make_unique<Binder>(*arena_, cpus_);
  }
  return arena_.get();
}

}  // namespace hostadam
