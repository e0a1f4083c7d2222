// Runs the vector loops over any length: a tail is padded to a block and takes the same code.

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "kernel/float_mode.h"
#include "kernel/instruction_set.h"

namespace hostadam {
namespace {

using PaddedBlock = std::array<float, kBlockElements>;
constexpr std::size_t kMostArrays = 6;
/// A gradient is cleared in runs this short, while it is still in L1.
constexpr std::size_t kClearElements = 256;

// The moments of unused embedding rows decay into subnormals, which many CPUs handle a hundred
// times slower. A flushed second moment moves the denominator by about 1e-19: nothing beside a
// usual eps, but a division by zero beside none.
constexpr float kSmallestEpsToFlush = 1e-15F;

/// Calls `visit(pointer, bytes per element)` on each array that is present.
template <class Visit>
void for_each_array(Spans& spans, const Visit& visit) {
  const auto if_present = [&](auto*& pointer, std::size_t width) {
    if (pointer != nullptr) visit(pointer, width);
  };
  if_present(spans.weight, element_bytes(spans.weight_dtype));
  if_present(spans.grad, element_bytes(spans.grad_dtype));
  if_present(spans.exp_avg, sizeof(float));
  if_present(spans.exp_avg_sq, sizeof(float));
  if_present(spans.max_exp_avg_sq, sizeof(float));
  if_present(spans.remainder, sizeof(std::int16_t));
  if_present(spans.master, sizeof(float));
  if_present(spans.copy, element_bytes(spans.copy_dtype));
}

void update_tail(const InstructionSet& set, Spans tail, const Coefficients& coefficients) {
  std::array<PaddedBlock, kMostArrays> blocks{};
  Spans padded = tail;
  padded.count = kBlockElements;
  std::size_t next = 0;
  for_each_array(padded, [&]<class T>(T*& pointer, std::size_t width) {
    pointer = static_cast<T*>(std::memcpy(blocks[next++].data(), pointer, tail.count * width));
  });

  set.update_blocks(padded, coefficients);

  next = 0;
  for_each_array(tail, [&]<class T>(T*& pointer, [[maybe_unused]] std::size_t width) {
    if constexpr (!std::is_const_v<T>) std::memcpy(pointer, &blocks[next], tail.count * width);
    ++next;
  });
}

void update_any_length(const InstructionSet& set, const Spans& spans,
                       const Coefficients& coefficients) {
  const std::size_t tail = spans.count % kBlockElements;
  Spans body = spans;
  body.count -= tail;
  set.update_blocks(body, coefficients);
  if (tail != 0) update_tail(set, spans.slice(body.count, tail), coefficients);
}

}  // namespace

std::size_t element_bytes(DType dtype) { return dtype == DType::Float32 ? 4 : 2; }

Spans Spans::slice(std::size_t offset, std::size_t length) const {
  Spans part = *this;
  part.count = length;
  for_each_array(part, [&]<class T>(T*& pointer, std::size_t width) {
    using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
    pointer = reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + (offset * width));
  });
  return part;
}

void Spans::validate() const {
  if (count == 0) return;
  if (weight == nullptr || grad == nullptr || exp_avg == nullptr || exp_avg_sq == nullptr) {
    throw std::invalid_argument("weight, grad, exp_avg and exp_avg_sq are all needed");
  }
  const bool split = remainder != nullptr;
  const bool mastered = master != nullptr;
  if (weight_dtype == DType::Float32 && (split || mastered)) {
    throw std::invalid_argument("an fp32 weight takes neither a remainder nor a master");
  }
  if (weight_dtype != DType::Float32 && copy != nullptr) {
    throw std::invalid_argument("only an fp32 weight takes a copy");
  }
  if (weight_dtype == DType::BFloat16 && split == mastered) {
    throw std::invalid_argument("a bf16 weight needs either a remainder or a master");
  }
  if (weight_dtype == DType::Float16 && (split || !mastered)) {
    throw std::invalid_argument("an fp16 weight needs a master and takes no remainder");
  }
}

void Kernel::update(const Spans& spans, const Coefficients& coefficients) const {
  const ScopedFloatMode mode(coefficients.eps >= kSmallestEpsToFlush);
  if (!spans.clear_grad) {
    update_any_length(*set_, spans, coefficients);
    return;
  }
  for (std::size_t done = 0; done < spans.count; done += kClearElements) {
    const Spans run = spans.slice(done, std::min(kClearElements, spans.count - done));
    update_any_length(*set_, run, coefficients);
    std::memset(const_cast<void*>(run.grad), 0, run.count * element_bytes(run.grad_dtype));
  }
}

double Kernel::sum_of_squares(const void* data, DType dtype, std::size_t count) const {
  const ScopedFloatMode mode(true);
  const std::size_t tail = count % kBlockElements;
  const double body = set_->sum_block_squares(data, dtype, count - tail);
  if (tail == 0) return body;

  const std::size_t width = element_bytes(dtype);
  PaddedBlock padded{};
  std::memcpy(padded.data(), static_cast<const std::byte*>(data) + ((count - tail) * width),
              tail * width);
  return body + set_->sum_block_squares(padded.data(), dtype, kBlockElements);
}

}  // namespace hostadam
