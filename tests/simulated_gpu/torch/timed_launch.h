#pragma once

// Kernel launches in the timed mode.

#include "operators.h"

namespace simulated_gpu {

/// Charges the call to the current stream. For a large call it also replaces the arguments with
/// results of the right shapes, and returns true. The caller computes any other.
bool launch_timed(const c10::OperatorHandle& op, torch::jit::Stack* stack);

/// Does the same for a copy within a device that is more than a memcpy.
bool launch_timed_copy(const at::Tensor& target, const at::Tensor& source);

}  // namespace simulated_gpu
