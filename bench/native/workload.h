#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "hostadam/engine.h"

namespace hostadam::bench {

struct Case {
  std::size_t elements;
  DType weight;
  WeightBits weight_bits;
  StateDType state;
  std::string isa;
  int threads;
  bool on_gpu;
};

inline constexpr Options kOptions{.lr = 0.01};

/// One tensor with a constant gradient, on huge pages.
class Workload {
 public:
  explicit Workload(const Case& shape);

  void* allocate(std::size_t size_bytes);
  /// Read plus written in host memory by an update in place.
  [[nodiscard]] double bytes_per_parameter() const;
  /// Throws unless every weight and moment is where `steps` steps from the start must leave it.
  void check(int steps) const;

  Spans spans;

 private:
  std::vector<Block> blocks_;
};

/// Widens the gradient, takes LibTorch's fused AdamW step on fp32 state, and narrows the weight.
std::function<void()> libtorch_recipe(Workload& workload, int threads);
/// The same step through hostadam::libtorch::AdamW.
std::function<void()> libtorch_front_end(Workload& workload, const Case& shape);

}  // namespace hostadam::bench
