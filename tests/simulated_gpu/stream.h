#pragma once

// Streams that run their work as late as CUDA allows, so that a missing wait gives a wrong result.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <vector>

struct CUstream_st;

namespace simulated_gpu {

using Stream = CUstream_st;
using Clock = std::chrono::steady_clock;

Clock::duration microseconds(double count);

/// For each stream, by its index, how many of its operations are known to have come earlier.
class VectorClock {
 public:
  [[nodiscard]] std::uint64_t operator[](std::size_t stream) const {
    return stream < ticks_.size() ? ticks_[stream] : 0;
  }
  void tick(std::size_t stream);
  void merge(const VectorClock& other);

 private:
  std::vector<std::uint64_t> ticks_;
};

/// A point in a stream, such as an event records.
struct Marker {
  [[nodiscard]] std::uint64_t tick() const;

  Stream* stream;
  VectorClock clock;
  /// When the stream passes this point, by the durations of its work.
  Clock::time_point time;
};

/// Who created a stream. Only hostadam and its tests use the driver API.
enum class Creator : std::uint8_t { Context, Runtime, Driver };

}  // namespace simulated_gpu

/// cuda.h leaves this type for the driver to define.
struct CUstream_st {
  /// Starts an operation, which follows everything that the host has waited for.
  void begin(const simulated_gpu::VectorClock& host, simulated_gpu::Clock::duration duration = {});
  /// Gives the current operation an effect, which stays queued until something needs it.
  void defer(std::function<void()> effect);
  /// Makes the current operation and all later ones follow `marker`.
  void follow(const simulated_gpu::Marker& marker);
  void run_until(std::uint64_t last_tick);

  [[nodiscard]] std::uint64_t tick() const { return clock[index]; }
  [[nodiscard]] simulated_gpu::Marker mark() {
    return {.stream = this, .clock = clock, .time = idle_from};
  }

  struct Deferred {
    std::uint64_t tick;
    std::function<void()> effect;
  };

  std::size_t index = 0;
  int device = 0;
  int priority = 0;
  simulated_gpu::Creator creator = simulated_gpu::Creator::Context;
  bool is_destroyed = false;
  bool is_capturing = false;
  simulated_gpu::VectorClock clock;
  simulated_gpu::Clock::time_point idle_from;
  std::list<Deferred> queue;
};
