#pragma once

#include <cstdint>
#include <map>

#include "stream.h"

namespace simulated_gpu {

/// What each thread of the host has waited for. control.h describes the clocks' numbers.
class HostClocks {
 public:
  /// Gives the calling thread this clock. Until the first call, all threads share one.
  void use(std::uint64_t number);
  void merge(std::uint64_t target, std::uint64_t source);

  VectorClock& of_any_thread() { return any_thread_; }
  VectorClock& of_this_thread();
  /// The clock that orders the calling thread's work on `stream`, and that its waits for that
  /// stream advance. hostadam's threads take turns on their streams through atomics, which the
  /// simulator cannot see, so they count as one.
  VectorClock& on(const Stream& stream);
  /// Notes that the calling thread has waited for `marker`.
  void learn(const Marker& marker);

 private:
  VectorClock& find(std::uint64_t number);

  VectorClock any_thread_;
  std::map<std::uint64_t, VectorClock> others_;
};

}  // namespace simulated_gpu
