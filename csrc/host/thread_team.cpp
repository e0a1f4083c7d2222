#include "host/thread_team.h"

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

using Mask = std::array<cpu_set_t, 8>;  // The 8,192 CPUs that Linux supports.

Mask mask_of(const std::vector<int>& cpus) {
  Mask mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof(Mask), mask.data());
  return mask;
}

int cpus_of_the_main_thread() {
  Mask mask{};
  sched_getaffinity(getpid(), sizeof(Mask), mask.data());
  return CPU_COUNT_S(sizeof(Mask), mask.data());
}

}  // namespace

/// Workers belong to the whole process, so each gets its own affinity back as it leaves.
class ThreadTeam::Binder : public tbb::task_scheduler_observer {
 public:
  Binder(tbb::task_arena& arena, const std::vector<int>& cpus)
      : task_scheduler_observer(arena), ours_(mask_of(cpus)) {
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
  Mask ours_;
  std::mutex mutex_;
  std::map<pid_t, Mask> bound_;
};

ThreadTeam::ThreadTeam(int most_threads, std::vector<int> cpus)
    : most_threads_(most_threads), cpus_(std::move(cpus)) {
  if (most_threads < 0) {
    throw std::invalid_argument("num_threads is " + std::to_string(most_threads));
  }
  const auto count = static_cast<int>(cpus_.size());
  if (most_threads_ == 1 || count <= cpus_of_the_main_thread() || !tbb_is_usable()) return;
  if (most_threads_ == 0 || most_threads_ > count) most_threads_ = count;
  // oneTBB's default limit is the number of the main thread's CPUs, which OpenMP may have cut to
  // one. The lowest control counts, so one for the whole machine leaves the program's in force.
  const long machine_cpus = std::max(sysconf(_SC_NPROCESSORS_CONF), 1L);
  raised_limit_ = std::make_unique<tbb::global_control>(
      tbb::global_control::max_allowed_parallelism, static_cast<std::size_t>(machine_cpus));
}

ThreadTeam::~ThreadTeam() {
  if ((arena_ || raised_limit_) && !tbb_is_usable()) {
    std::ignore = std::tuple(arena_.release(), binder_.release(), raised_limit_.release());
  }
}

int ThreadTeam::size() const {
  if (most_threads_ == 1 || !tbb_is_usable()) return 1;
  const auto limit = static_cast<int>(
      tbb::global_control::active_value(tbb::global_control::max_allowed_parallelism));
  return most_threads_ == 0 ? limit : std::min(most_threads_, limit);
}

void ThreadTeam::bind_this_thread() const {
  if (!cpus_.empty()) sched_setaffinity(0, sizeof(Mask), mask_of(cpus_).data());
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
