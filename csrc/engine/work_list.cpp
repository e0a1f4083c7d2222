#include "engine/work_list.h"

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace hostadam {
namespace {

struct WeightRange {
  std::uintptr_t start;
  std::uintptr_t end;
  std::size_t tensor;
};

/// Weights that overlap, directly or through others, get successive rounds in the caller's order.
/// Host and device addresses never collide, since CUDA keeps one address space for both.
std::vector<std::size_t> round_numbers(std::span<const TensorUpdate> tensors) {
  std::vector<WeightRange> ranges;
  ranges.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Spans& spans = tensors[i].spans;
    const auto start = reinterpret_cast<std::uintptr_t>(spans.weight);
    const std::size_t size = spans.count * element_bytes(spans.weight_dtype);
    if (size != 0) ranges.push_back({.start = start, .end = start + size, .tensor = i});
  }
  std::ranges::sort(ranges, {}, &WeightRange::start);

  std::vector<std::size_t> rounds(tensors.size());
  for (auto first = ranges.begin(); first != ranges.end();) {
    auto last = first + 1;
    for (std::uintptr_t end = first->end; last != ranges.end() && last->start < end; ++last) {
      end = std::max(end, last->end);
    }
    std::ranges::sort(first, last, {}, &WeightRange::tensor);
    for (std::size_t round = 0; first != last; ++first) rounds[first->tensor] = round++;
  }
  return rounds;
}

}  // namespace

std::vector<Round> plan_rounds(std::span<const TensorUpdate> tensors, double grad_multiplier) {
  const std::vector<std::size_t> numbers = round_numbers(tensors);
  std::vector<Round> rounds;
  Coefficients coefficients{};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorUpdate& tensor = tensors[i];
    try {
      tensor.spans.validate();
      if (tensor.location.device != Location::kHost &&
          (tensor.spans.copy != nullptr || tensor.spans.clear_grad)) {
        throw std::invalid_argument("copy and clear_grad are for tensors on the host");
      }
      // Neighbours nearly always agree, and two pow() calls cost as much as a small tensor.
      if (i == 0 || tensor.step != tensors[i - 1].step ||
          tensor.options != tensors[i - 1].options) {
        coefficients = Coefficients::at_step(tensor.options, tensor.step, grad_multiplier);
      }
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument("tensor " + std::to_string(i) + ": " + error.what());
    }
    if (tensor.spans.count == 0) continue;

    rounds.resize(std::max(rounds.size(), numbers[i] + 1));
    WorkList& list = rounds[numbers[i]][tensor.location.device];
    list.jobs.push_back({.tensor = &tensor, .coefficients = coefficients});
    list.plan.append(tensor.spans.count);
  }
  return rounds;
}

}  // namespace hostadam
