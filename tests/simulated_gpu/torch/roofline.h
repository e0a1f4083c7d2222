#pragma once

// What one call of an operator asks of a card.

#include <span>

#include "operators.h"

namespace simulated_gpu {

/// What all calls of an operator have in common whose arguments have the same shapes.
struct Work {
  double flops = 0;
  double bytes = 0;
  /// Whether the call is too large to be worth computing, and its results' shapes are known.
  bool is_skipped = false;
  /// The arguments as the call leaves them, and its results, with meta tensors in place of others.
  torch::jit::Stack arguments;
  torch::jit::Stack results;
};

/// The result lives for good.
const Work& work_of(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

/// The bytes that a kernel moves to read or write this tensor. An expanded one counts once.
std::size_t traffic_bytes(const at::Tensor& tensor);

/// A program branches on ids, masks and a few floats, so only those are computed.
bool is_large(const at::Tensor& tensor);

}  // namespace simulated_gpu
