#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hostadam/libtorch.h"
#include "hostadam/state.h"

namespace hostadam::libtorch {

/// The newest format. Only state that an earlier release would misread is marked with it.
inline constexpr std::int64_t kFormatVersion = 2;

/// Empty unless the kernel reads this tensor's dtype.
std::optional<DType> dtype_of(const at::Tensor& tensor);

/// A parameter's state, and the form that a step needs it in.
struct Wanted {
  /// Dense, and laid out as the kernel will see it.
  at::Tensor weight;
  /// Null before the first step.
  const ParamState* source;
  bool amsgrad;
  std::string name;
};

/// Gives `spans` the precision for `weight`, and points it at the state's arrays. False unless all
/// are there, in the form for `weight`.
bool bind_state(Spans& spans, const ParamState& state, const at::Tensor& weight, bool amsgrad);

/// New pooled states, converted from their sources. Throws c10::Error or OutOfMemory.
std::vector<ParamState> make_states(const std::vector<Wanted>& wanted, Precision precision,
                                    Engine& engine, int numa_node);

}  // namespace hostadam::libtorch
