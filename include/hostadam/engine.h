#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "hostadam/kernel.h"
#include "hostadam/pool.h"

#pragma GCC visibility push(default)
namespace hostadam {

/// Where a weight and its gradient live. State is always on the host. If the update has a
/// `Spans::copy`, this is where the copy lives, and the weight and its gradient are on the host.
struct Location {
  static constexpr int kHost = -1;

  /// A CUDA device ordinal, or kHost.
  int device = kHost;
  /// The CUstream that produces the gradient. Copies start after the work queued on it.
  void* stream = nullptr;

  bool operator==(const Location&) const = default;
};

/// A host array, as long as its tensor, that holds the gradient once that has left its device.
struct Offloaded {
  void* data = nullptr;
  DType dtype = DType::Float32;
  /// Whether it holds earlier gradients, to which a new one is added.
  bool accumulate = false;
  /// If set, receives the gradient's sum of squares, which is taken in the same pass as it is
  /// offloaded.
  double* sum_of_squares = nullptr;
  /// If set, a bf16 array is rounded stochastically. See Transfer.
  std::optional<std::uint64_t> noise_key = std::nullopt;
};

enum class Action : std::uint8_t {
  /// Updates state and weight, from the offloaded gradient if there is one.
  Update,
  /// Only moves `spans.grad` into `offloaded`. It needs no weight and no state.
  Offload,
};

/// Tensors given to Engine::submit are numbered from 1, and finish in that order.
using Ticket = std::uint64_t;

/// One dimension of a non-contiguous array. The stride is in elements.
struct Dimension {
  std::size_t size;
  std::size_t stride;
};
inline constexpr std::size_t kMostDimensions = 8;

struct TensorUpdate {
  Spans spans;
  Options options;
  /// The number of this update for this tensor, from 1.
  std::int64_t step = 1;
  Location location;
  Action action = Action::Update;
  Offloaded offloaded{};  // NOLINT(readability-redundant-member-init): may be left out
  /// The dimensions of a non-contiguous weight, by rising stride; empty for a contiguous one. The
  /// other arrays are contiguous in the same order. It is only for a plain update on the host.
  std::span<const Dimension> weight_layout{};  // NOLINT(readability-redundant-member-init)
  /// Multiplies this tensor's gradient, together with the multiplier of the whole step.
  double grad_multiplier = 1.0;
};

struct HostGradient {
  const void* data = nullptr;
  DType dtype = DType::Float32;
  std::size_t count = 0;
};

/// The pinned ring has this many slots. While one is being updated and one uploaded, downloads run
/// ahead into the others.
inline constexpr std::size_t kRingSlots = 6;

struct EngineConfig {
  /// The most threads to use; 0 means every CPU that the process may run on.
  int num_threads = 0;
  /// The size of each slot of the pinned ring that CUDA tensors pass through. Engines that agree on
  /// this and on `numa_node` share one ring.
  std::size_t slot_bytes = std::size_t{16} << 20;
  /// The CPUs that workers and the background thread keep to; empty means any. A refusal is
  /// ignored.
  std::vector<int> cpus{};  // NOLINT(readability-redundant-member-init): may be left out
  /// Where the ring goes, if not negative.
  int numa_node = -1;
  /// One of Kernel::available(); empty means the default Kernel's.
  std::string isa{};  // NOLINT(readability-redundant-member-init): may be left out
  /// The most threads for submitted work, if that is to be fewer; 0 means `num_threads`.
  int background_threads = 0;
  /// If set, the background thread calls this after tickets have finished. It must not throw or
  /// call the engine.
  void (*on_progress)() = nullptr;
};

/// How the thread that led a step spent it. The copies that overlap the update do not show.
struct StepSeconds {
  /// For the GPU's earlier work and the first chunk.
  double waiting = 0;
  /// For later chunks to arrive.
  double copy_in = 0;
  double update = 0;
  /// For the last weights to arrive on the GPU.
  double copy_out = 0;

  StepSeconds& operator+=(const StepSeconds& other);
};

/// Steps many tensors at once, on the host and on CUDA devices. While step() runs, no other thread
/// may use the engine.
/// No result depends on the number of threads or on which tensors share a call.
class Engine {
 public:
  explicit Engine(const EngineConfig& config = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  /// Finishes what was submitted.
  ~Engine();

  /// Returns once every new weight is in place. Tensors whose weights overlap are updated one after
  /// the other, in the order given. Only PartialStep is thrown after the first write.
  StepSeconds step(std::span<const TensorUpdate> tensors, double grad_multiplier = 1.0);

  /// Validates the same work and leaves it to a background thread, which starts on each CUDA tensor
  /// after what is on its stream now. Returns the last tensor's ticket. Every array must stay as it
  /// is, and alive, until its ticket has finished.
  Ticket submit(std::span<const TensorUpdate> tensors, double grad_multiplier = 1.0);
  /// Returns once every tensor up to `ticket` is in place. A failure in the background drops all
  /// submitted work, and the next call of wait(), submit() or step() throws it as PartialStep.
  void wait(Ticket ticket);
  /// The last ticket that has succeeded or whose failure has been thrown.
  [[nodiscard]] Ticket finished() const;
  /// How long the background thread has worked or waited for copies, in all.
  [[nodiscard]] StepSeconds background_seconds() const;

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
#pragma GCC visibility pop
