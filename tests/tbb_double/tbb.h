#pragma once

// What hostadam uses of oneTBB, on plain threads, for the ThreadSanitizer build. That cannot see
// the synchronisation inside the real library, and would report every task.

#include <cstddef>
#include <future>

namespace tbb {

template <class Index>
struct blocked_range {
  blocked_range(Index first, Index last) : first_(first), last_(last) {}
  [[nodiscard]] Index begin() const { return first_; }
  [[nodiscard]] Index end() const { return last_; }

 private:
  Index first_;
  Index last_;
};

template <class First, class Second>
void parallel_invoke(const First& first, const Second& second) {
  auto other = std::async(std::launch::async, second);
  first();
  other.get();
}

template <class Range, class Body>
void parallel_for(const Range& range, const Body& body) {
  const auto middle = range.begin() + ((range.end() - range.begin()) / 2);
  parallel_invoke([&] { body(Range(range.begin(), middle)); },
                  [&] { body(Range(middle, range.end())); });
}

struct task_arena {
  explicit task_arena(int /*threads*/) {}
  template <class Work>
  void execute(const Work& work) {
    work();
  }
};

struct global_control {
  enum Parameter { max_allowed_parallelism };
  global_control(Parameter /*parameter*/, std::size_t /*value*/) {}
  static std::size_t active_value(Parameter /*parameter*/) { return 64; }
};

struct task_scheduler_observer {
  explicit task_scheduler_observer(task_arena& /*arena*/) {}
  virtual ~task_scheduler_observer() = default;
  void observe(bool /*state*/) {}
  virtual void on_scheduler_entry(bool /*is_worker*/) {}
  virtual void on_scheduler_exit(bool /*is_worker*/) {}
};

}  // namespace tbb
