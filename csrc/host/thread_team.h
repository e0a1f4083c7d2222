#pragma once

#include <oneapi/tbb/blocked_range.h>
#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/parallel_invoke.h>
#include <oneapi/tbb/task_arena.h>

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

namespace hostadam {

/// The engine's threads: the caller plus the workers of a oneTBB arena of our own.
///
/// oneTBB does not survive fork, so in the child of a process that has started it the caller works
/// alone.
class ThreadTeam {
 public:
  /// 0 asks for every CPU that the process may run on. No thread starts before the first work.
  /// Workers keep to `cpus`, if there are any, while they work for this team. These may be more
  /// than the main thread may run on.
  ThreadTeam(int most_threads, std::vector<int> cpus);
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;
  ~ThreadTeam();

  [[nodiscard]] int size() const;
  /// Keeps the calling thread to the team's CPUs for good. It is for threads of hostadam's own.
  void bind_this_thread() const;

  /// Calls `body(first, last)` on disjoint ranges that cover [0, count).
  template <class Body>
  void for_ranges(std::size_t count, const Body& body) {
    tbb::task_arena* arena = count > 1 ? started_arena() : nullptr;
    if (arena == nullptr) {
      body(std::size_t{0}, count);
    } else {
      arena->execute([&] { spread(count, body); });
    }
  }

  /// The same, but one thread runs `errand` while the others begin, and then joins them.
  template <class Body, class Errand>
  void for_ranges_after(const Errand& errand, std::size_t count, const Body& body) {
    tbb::task_arena* arena = count > 1 ? started_arena() : nullptr;
    if (arena == nullptr) {
      errand();
      body(std::size_t{0}, count);
      return;
    }
    // Not a task_group, which needs a symbol that an older oneTBB in the process would lack.
    arena->execute([&] { tbb::parallel_invoke([&] { spread(count, body); }, errand); });
  }

 private:
  class Binder;

  template <class Body>
  static void spread(std::size_t count, const Body& body) {
    using Range = tbb::blocked_range<std::size_t>;
    tbb::parallel_for(Range(0, count), [&](const Range& r) { body(r.begin(), r.end()); });
  }

  /// Null when the caller works alone.
  tbb::task_arena* started_arena();

  int most_threads_;
  std::vector<int> cpus_;
  std::unique_ptr<tbb::global_control> raised_limit_;
  std::mutex starting_;
  std::unique_ptr<tbb::task_arena> arena_;
  std::unique_ptr<Binder> binder_;
};

}  // namespace hostadam
