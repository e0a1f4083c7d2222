#include "host/thread_team.h"

#include <gtest/gtest.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/task_group.h>
#include <sched.h>

#include <atomic>
#include <latch>
#include <thread>

namespace hostadam {
namespace {

int usable_cpus() {
  cpu_set_t set;
  EXPECT_EQ(sched_getaffinity(0, sizeof(set), &set), 0);
  return CPU_COUNT(&set);
}

/// How many CPUs the worker and the caller may use while both are at work.
std::pair<int, int> cpus_at_work(const std::vector<int>& cpus) {
  const tbb::global_control two(tbb::global_control::max_allowed_parallelism, 2);
  ThreadTeam team(2, cpus);
  const auto caller = std::this_thread::get_id();
  std::pair<int, int> seen;
  std::latch both(2);
  team.for_ranges(2, [&](std::size_t, std::size_t) {
    both.arrive_and_wait();
    (std::this_thread::get_id() == caller ? seen.second : seen.first) = usable_cpus();
  });
  return seen;
}

TEST(ThreadTeam, BindsItsWorkersAloneAndIgnoresARefusal) {
  const int all = usable_cpus();
  if (all < 2) GTEST_SKIP() << "needs two CPUs";
  EXPECT_EQ(cpus_at_work({sched_getcpu()}), std::pair(1, all));
  EXPECT_EQ(cpus_at_work({8000}), std::pair(all, all));
}

TEST(ThreadTeam, ItsLimitLeavesOtherUsersOfTbbAlone) {
  const int before = tbb::this_task_arena::max_concurrency();
  ThreadTeam team(1, {});
  std::atomic<int> inside = 0;
  team.for_ranges(9,
                  [&](std::size_t, std::size_t) { inside = tbb::task_arena().max_concurrency(); });
  EXPECT_EQ(inside, before);
}

TEST(ThreadTeam, ACallersCancelledTaskDoesNotCutItsWorkShort) {
  ThreadTeam team(0, {});
  std::atomic<std::size_t> covered = 0;
  const auto count = [&](std::size_t first, std::size_t last) { covered += last - first; };
  tbb::task_group group;
  group.run_and_wait([&] {
    group.cancel();
    team.for_ranges(1000, count);
    team.for_ranges_after([&] { ++covered; }, 1000, count);
  });
  EXPECT_EQ(covered, 2001U);
}

}  // namespace
}  // namespace hostadam
