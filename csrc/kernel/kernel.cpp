// Runs the vector loops over any length: a tail is padded to a block and takes the same code.

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>
#include <type_traits>

#include "hostadam/state.h"
#include "kernel/float_mode.h"
#include "kernel/instruction_set.h"

namespace hostadam {
namespace {

using PaddedBlock = std::array<float, kBlockElements>;
/// Beside the state, Spans has a weight, a new weight, a gradient and a copy.
constexpr std::size_t kMostArrays = kMostStateArrays + 4;
/// A gradient is cleared in runs this short, while it is still in L1.
constexpr std::size_t kClearElements = 256;

// The moments of unused embedding rows decay into subnormals, which many CPUs handle a hundred
// times slower. A flushed second moment moves the denominator by about 1e-19: nothing beside a
// usual eps, but a division by zero beside none.
constexpr float kSmallestEpsToFlush = 1e-15F;

/// Calls `visit(pointer, size)` on each array that is present, `size` being its bytes for `count`
/// elements.
template <class Visit>
void for_each_array(Spans& spans, std::size_t count, const Visit& visit) {
  const auto if_present = [&](auto*& pointer, std::size_t size) {
    if (pointer != nullptr) visit(pointer, size);
  };
  if_present(spans.weight, count * element_bytes(spans.weight_dtype));
  if_present(spans.grad, count * element_bytes(spans.grad_dtype));
  if_present(spans.exp_avg, count * element_bytes(spans.state_dtype));
  if_present(spans.exp_avg_sq, count * element_bytes(spans.state_dtype));
  if_present(spans.moment_scales, blocks_in(count) * 2 * sizeof(std::int16_t));
  if_present(spans.max_exp_avg_sq, count * sizeof(float));
  if_present(spans.remainder, count * sizeof(std::int16_t));
  if_present(spans.remainder_int8, count);
  if_present(spans.master, count * sizeof(float));
  if_present(spans.copy, count * element_bytes(spans.copy_dtype));
}

/// A copy of less than a block, padded with zeros to a whole one. The noise is made for elements
/// in twos, so a single element from an odd position has to be the second of its block.
class PaddedPart {
 public:
  explicit PaddedPart(const Spans& part, bool is_second = false)
      : part_(part), padded_(part), is_second_(is_second) {
    padded_.count = kBlockElements;
    padded_.position -= is_second ? 1 : 0;
    std::size_t next = 0;
    for_each_array(padded_, part_.count, [&]<class T>(T*& pointer, std::size_t size) {
      std::memcpy(place(next, size), pointer, size);
      pointer = static_cast<T*>(place(next++, 0));
    });
  }
  PaddedPart(const PaddedPart&) = delete;
  PaddedPart& operator=(const PaddedPart&) = delete;

  [[nodiscard]] const Spans& spans() const { return padded_; }

  void write_back() {
    std::size_t next = 0;
    for_each_array(part_, part_.count,
                   [&]<class T>(T*& pointer, [[maybe_unused]] std::size_t size) {
                     if constexpr (!std::is_const_v<T>)
                       std::memcpy(pointer, place(next, size), size);
                     ++next;
                   });
  }

 private:
  void* place(std::size_t array, std::size_t size) {
    return reinterpret_cast<std::byte*>(blocks_[array].data()) + (is_second_ ? size : 0);
  }

  std::array<PaddedBlock, kMostArrays> blocks_{};
  Spans part_;
  Spans padded_;
  bool is_second_;
};

Spans tail_of(const Spans& spans) {
  return spans.slice(spans.count - (spans.count % kBlockElements), spans.count % kBlockElements);
}

Spans whole_blocks(Spans spans) {
  spans.count -= spans.count % kBlockElements;
  return spans;
}

void update_any_length(const InstructionSet& set, Spans spans, const Coefficients& coefficients) {
  const auto update_padded = [&](PaddedPart part) {
    set.update_blocks(part.spans(), coefficients);
    part.write_back();
  };
  // Only the rounding noise depends on the position, and int8 moments never begin at an odd one.
  const bool has_noise =
      spans.state_dtype == StateDType::BFloat16 || spans.weight_bits != WeightBits::Bits32;
  if (has_noise && spans.position % 2 != 0 && spans.count != 0) {
    update_padded(PaddedPart(spans.slice(0, 1), true));
    spans = spans.slice(1, spans.count - 1);
  }
  if (spans.count >= kBlockElements) set.update_blocks(whole_blocks(spans), coefficients);
  if (spans.count % kBlockElements != 0) update_padded(PaddedPart(tail_of(spans)));
}

Transfer slice_of(Transfer transfer, std::size_t offset, std::size_t length) {
  transfer.count = length;
  transfer.position += offset;
  transfer.to = static_cast<std::byte*>(transfer.to) + (offset * element_bytes(transfer.to_dtype));
  transfer.from =
      static_cast<const std::byte*>(transfer.from) + (offset * element_bytes(transfer.from_dtype));
  return transfer;
}

/// Transfers less than a block, which starts at element `first` of a padded one.
void transfer_padded(const InstructionSet& set, const Transfer& part, std::size_t first = 0) {
  PaddedBlock to{};
  PaddedBlock from{};
  Transfer padded = part;
  padded.count = kBlockElements;
  padded.position -= first;
  padded.to = to.data();
  padded.from = from.data();
  const Transfer inner = slice_of(padded, first, part.count);
  const std::size_t to_bytes = part.count * element_bytes(part.to_dtype);
  std::memcpy(inner.to, part.to, to_bytes);
  std::memcpy(const_cast<void*>(inner.from), part.from,
              part.count * element_bytes(part.from_dtype));
  set.transfer_blocks(padded);
  std::memcpy(part.to, inner.to, to_bytes);
}

}  // namespace

std::size_t element_bytes(DType dtype) { return dtype == DType::Float32 ? 4 : 2; }

std::size_t element_bytes(StateDType dtype) {
  if (dtype == StateDType::Int8) return 1;
  return dtype == StateDType::Float32 ? 4 : 2;
}

Spans Spans::slice(std::size_t offset, std::size_t length) const {
  Spans part = *this;
  part.count = length;
  part.position += offset;
  for_each_array(part, offset, [&]<class T>(T*& pointer, std::size_t size) {
    using Byte = std::conditional_t<std::is_const_v<T>, const std::byte, std::byte>;
    pointer = reinterpret_cast<T*>(reinterpret_cast<Byte*>(pointer) + size);
  });
  return part;
}

void Spans::validate() const {
  if (count == 0) return;
  if (weight == nullptr || grad == nullptr || exp_avg == nullptr || exp_avg_sq == nullptr) {
    throw std::invalid_argument("weight, grad, exp_avg and exp_avg_sq are all needed");
  }
  if ((state_dtype == StateDType::Int8) != (moment_scales != nullptr)) {
    throw std::invalid_argument("moment_scales go with int8 moments, and with no others");
  }
  if (state_dtype == StateDType::Int8 && position % kScaleElements != 0) {
    throw std::invalid_argument("int8 moments cannot be cut inside a block");
  }
  const bool split = remainder != nullptr;
  const bool mastered = master != nullptr;
  if (weight_dtype == DType::Float32 && (split || mastered)) {
    throw std::invalid_argument("an fp32 weight takes neither a remainder nor a master");
  }
  if (weight_dtype != DType::Float32 && copy != nullptr) {
    throw std::invalid_argument("only an fp32 weight takes a copy");
  }
  const auto is_bf16_with = [&](WeightBits bits) {
    return weight_dtype == DType::BFloat16 && weight_bits == bits;
  };
  if (is_bf16_with(WeightBits::Bits32) && split == mastered) {
    throw std::invalid_argument("a bf16 weight needs either a remainder or a master");
  }
  if (weight_bits != WeightBits::Bits32 && (split || mastered)) {
    throw std::invalid_argument("a remainder or a master keeps 32 bits, so weight_bits must be 32");
  }
  if (is_bf16_with(WeightBits::Bits24) != (remainder_int8 != nullptr)) {
    throw std::invalid_argument("remainder_int8 goes with a bf16 weight of 24 bits, and no other");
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

void Kernel::convert_moments(const Spans& from, const Spans& to) const {
  set_->convert_blocks(whole_blocks(from), whole_blocks(to));
  if (from.count % kBlockElements == 0) return;
  PaddedPart tail(tail_of(to));
  set_->convert_blocks(PaddedPart(tail_of(from)).spans(), tail.spans());
  tail.write_back();
}

void Kernel::transfer(const Transfer& transfer) const {
  if (!transfer.add && transfer.to_dtype == transfer.from_dtype) {
    std::memcpy(transfer.to, transfer.from, transfer.count * element_bytes(transfer.to_dtype));
    if (transfer.sum_of_squares != nullptr) {
      *transfer.sum_of_squares += sum_of_squares(transfer.to, transfer.to_dtype, transfer.count);
    }
    return;
  }
  const ScopedFloatMode mode(false);
  // The noise is made for elements in twos.
  const std::size_t head = transfer.noise_key ? std::min(transfer.position % 2, transfer.count) : 0;
  const std::size_t tail = (transfer.count - head) % kBlockElements;
  if (head != 0) transfer_padded(*set_, slice_of(transfer, 0, head), 1);
  set_->transfer_blocks(slice_of(transfer, head, transfer.count - head - tail));
  if (tail != 0) transfer_padded(*set_, slice_of(transfer, transfer.count - tail, tail));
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
