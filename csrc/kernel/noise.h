#pragma once

// The noise that rounds the reduced formats of moments, weights and sums of gradients.
//
// At beta2 = 0.999 a step moves the second moment by less than half a unit of a reduced format, so
// ordinary rounding would freeze it. Adding noise below the last kept bit and truncating makes the
// stored value right on average.

#include <cstddef>
#include <cstdint>
#include <xsimd/xsimd.hpp>

#include "kernel/lanes.h"

namespace hostadam {

/// Elements 2n and 2n + 1 take the lowest and the highest bits of offset + n * stride, where the
/// offset and the stride are the two halves of the step's key. The offset makes each element's
/// noise uniform and independent from step to step. The stride keeps neighbours uncorrelated.
template <class Isa, int kBits>
class CounterNoise {
 public:
  /// `position` must be even.
  CounterNoise(std::size_t position, std::uint64_t key) {
    const auto offset = static_cast<std::uint32_t>(key);
    const auto stride = static_cast<std::uint32_t>(key >> 32);
    std::uint32_t lanes[Bits<Isa>::size];
    for (std::size_t k = 0; k < Bits<Isa>::size; ++k) {
      lanes[k] = offset + (static_cast<std::uint32_t>((position / 2) + k) * stride);
    }
    counter_ = Bits<Isa>::load_unaligned(lanes);
    increment_ = Bits<Isa>(static_cast<std::uint32_t>(Bits<Isa>::size) * stride);
  }

  /// The noise of the next Pair.
  BitPair<Isa> next() {
    const Bits<Isa> both = counter_;
    counter_ += increment_;
    return in_pair_order<Isa>(both & constant<Bits<Isa>>((1U << kBits) - 1), both >> (32 - kBits));
  }

 private:
  Bits<Isa> counter_;
  Bits<Isa> increment_;
};

/// Half a unit, which makes truncation round to nearest.
template <class Isa, int kBits>
struct NoNoise {
  BitPair<Isa> next() { return {Bits<Isa>(1U << (kBits - 1)), Bits<Isa>(1U << (kBits - 1))}; }
};

/// The upper halves of the values, once the noise has been added to their bits.
template <class Isa>
Halves<Isa> truncated(const Pair<Isa>& values, const BitPair<Isa>& noise) {
  return Isa::high_halves(bits_of<Isa>(values[0]) + noise[0], bits_of<Isa>(values[1]) + noise[1]);
}

}  // namespace hostadam
