#pragma once

#include <cstddef>

#include "hostadam/kernel.h"

namespace hostadam {

/// The vector loops take multiples of this many elements: one cache line of 16-bit values.
inline constexpr std::size_t kBlockElements = kScaleElements;

/// What each isa_*.cpp exports. It is constant data, so no code of theirs runs before the CPU
/// check.
struct InstructionSet {
  const char* name;
  void (*update_blocks)(const Spans& spans, const Coefficients& coefficients);
  void (*convert_blocks)(const Spans& from, const Spans& to);
  double (*sum_block_squares)(const void* data, DType dtype, std::size_t count);
  void (*transfer_blocks)(const Transfer& transfer);
};

extern const InstructionSet kAvx512;
extern const InstructionSet kAvx2;
extern const InstructionSet kSse2;
extern const InstructionSet kNeon;

}  // namespace hostadam
