#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "cuda/resources.h"
#include "hostadam/engine.h"

namespace hostadam {

/// A gradient that is being offloaded is summed in blocks of this size from its own start, while
/// each is in the cache. The sum thus does not depend on how the work is cut.
inline constexpr std::size_t kSumBlockElements = 4096;

/// A validated action on one tensor.
struct Job {
  /// These three say what has to be copied down or up, if the location is a device.
  [[nodiscard]] bool reads_weight() const { return !has_copy() && !offloads(); }
  [[nodiscard]] bool reads_grad() const {
    return !has_copy() && (offloads() || tensor.offloaded.data == nullptr);
  }
  [[nodiscard]] bool writes_weight() const { return !offloads(); }

  /// With a copy, that takes the weight's place on the device.
  [[nodiscard]] bool has_copy() const { return tensor.spans.copy != nullptr; }
  [[nodiscard]] DType device_weight_dtype() const {
    return has_copy() ? tensor.spans.copy_dtype : tensor.spans.weight_dtype;
  }

  [[nodiscard]] bool offloads() const { return tensor.action == Action::Offload; }
  [[nodiscard]] bool wants_sum() const {
    return offloads() && tensor.offloaded.sum_of_squares != nullptr;
  }

  /// Acts on `piece`, which begins at element `offset`. Its weight and gradient are on the host.
  void perform(const Kernel& kernel, Spans piece, std::size_t offset) const;
  /// Adds up the blocks' sums, once all of the job has been performed.
  void report_sum() const;

  TensorUpdate tensor;
  Coefficients coefficients;
  /// Null for a tensor on the host.
  std::shared_ptr<const cuda::Fence> ready;
  /// It has one element for each block if the job wants a sum.
  mutable std::vector<double> block_sums{};  // NOLINT(readability-redundant-member-init)
};

/// Throws std::invalid_argument or CudaError, and writes nothing.
std::vector<Job> make_jobs(std::span<const TensorUpdate> tensors, double grad_multiplier);

}  // namespace hostadam
