#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "hostadam/kernel.h"
#include "hostadam/pool.h"

namespace hostadam {

/// Where a weight and its gradient live. State is always on the host.
struct Location {
  static constexpr int kHost = -1;

  /// A CUDA device ordinal, or kHost.
  int device = kHost;
  /// The CUstream that produces the gradient. Copies start after the work queued on it.
  void* stream = nullptr;

  bool operator==(const Location&) const = default;
};

struct TensorUpdate {
  Spans spans;
  Options options;
  /// The number of this update for this tensor, from 1.
  std::int64_t step = 1;
  Location location;
};

struct HostGradient {
  const void* data = nullptr;
  DType dtype = DType::Float32;
  std::size_t count = 0;
};

struct EngineConfig {
  /// The most threads to use; 0 means every CPU that the process may run on.
  int num_threads = 0;
  /// The size of each slot of the pinned ring that CUDA tensors pass through.
  std::size_t slot_bytes = std::size_t{16} << 20;
  /// The CPUs that worker threads keep to; empty means any. A refusal is ignored.
  std::vector<int> cpus{};  // NOLINT(readability-redundant-member-init): may be left out
  /// Where the ring goes, if not negative.
  int numa_node = -1;
};

/// How the calling thread spent a step. The copies that overlap the update do not show.
struct StepSeconds {
  /// For the GPU's earlier work and the first chunk.
  double waiting = 0;
  /// For later chunks to arrive.
  double copy_in = 0;
  double update = 0;
  /// For the last weights to arrive on the GPU.
  double copy_out = 0;
};

/// Steps many tensors at once, on the host and on CUDA devices. One caller at a time.
/// No result depends on the number of threads or on which tensors share a call.
class Engine {
 public:
  explicit Engine(const EngineConfig& config = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// Returns once every new weight is in place. Tensors whose weights overlap are updated one after
  /// the other, in the order given. Only PartialStep is thrown after the first write.
  StepSeconds step(std::span<const TensorUpdate> tensors, double grad_multiplier = 1.0);

  [[nodiscard]] std::vector<double> sums_of_squares(std::span<const HostGradient> gradients);

  /// Faults in the pages of fresh blocks, from the threads that will update them.
  void first_touch(std::span<const std::span<std::byte>> blocks);

  /// Conditions that cost speed but leave results unchanged, each reported once.
  [[nodiscard]] std::vector<std::string> take_warnings();

  [[nodiscard]] std::size_t staging_bytes() const;
  [[nodiscard]] int num_threads() const;
  [[nodiscard]] std::string_view isa() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

/// Call when the process begins to exit: from then on destructors leave CUDA alone.
void notify_exit();

}  // namespace hostadam
