#pragma once

// How the two moments are stored. A codec loads and stores one block at a time.
//
// At beta2 = 0.999 a step moves the second moment by less than half a unit of a reduced format, so
// ordinary rounding would freeze it. Adding noise below the last kept bit and truncating makes the
// stored value right on average.

#include <cstddef>
#include <cstdint>
#include <xsimd/xsimd.hpp>

#include "kernel/formats.h"
#include "kernel/instruction_set.h"

namespace hostadam {

template <class Isa>
struct MomentBlock {
  Pair<Isa> first[kBlockPairs<Isa>];
  Pair<Isa> second[kBlockPairs<Isa>];
};

/// 32 bits for each element: the low half rounds the first moment, and the high half the second.
template <class Isa>
class CounterNoise {
 public:
  CounterNoise(std::size_t position, std::uint32_t key) {
    std::uint32_t lanes[Bits<Isa>::size];
    for (std::size_t k = 0; k < Bits<Isa>::size; ++k) lanes[k] = key + spread(position + k);
    counter_ = Bits<Isa>::load_unaligned(lanes);
  }

  /// The key alone makes an element's noise uniform from step to step. The mixing is only there to
  /// keep neighbours from rounding in a pattern.
  Bits<Isa> next() {
    const Bits<Isa> mixed = (counter_ ^ (counter_ >> 16)) * Bits<Isa>(0x7feb352d);
    counter_ += Bits<Isa>(spread(Bits<Isa>::size));
    return mixed ^ (mixed >> 15);
  }

 private:
  static std::uint32_t spread(std::size_t i) { return static_cast<std::uint32_t>(i) * 0x9e3779b1U; }

  Bits<Isa> counter_;
};

/// Half a unit for both moments, which makes truncation round to nearest.
template <class Isa>
struct NoNoise {
  Bits<Isa> next() { return Bits<Isa>(0x80008000); }
};

template <class Isa, class Stored>
struct MomentArrays {
  explicit MomentArrays(const Spans& spans)
      : first(static_cast<Stored*>(spans.exp_avg)),
        second(static_cast<Stored*>(spans.exp_avg_sq)) {}

  void prefetch(std::size_t block) const {
    prefetch_block<Isa>(first + block);
    prefetch_block<Isa>(second + block);
  }

  Stored* first;
  Stored* second;
};

template <class Isa, class Format>
struct FloatMoments : MomentArrays<Isa, typename Format::Stored> {
  using MomentArrays<Isa, typename Format::Stored>::MomentArrays;

  void load(std::size_t block, MomentBlock<Isa>& moments) const {
    for (std::size_t k = 0; k < kBlockPairs<Isa>; ++k) {
      moments.first[k] = Format::load(this->first + block + (k * kPairElements<Isa>));
      moments.second[k] = Format::load(this->second + block + (k * kPairElements<Isa>));
    }
  }

  template <class Noise>
  void store(std::size_t block, const MomentBlock<Isa>& moments,
             [[maybe_unused]] Noise& noise) const {
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kBlockPairs<Isa>; ++k) {
      const std::size_t i = block + (k * kPairElements<Isa>);
      if constexpr (sizeof(typename Format::Stored) == sizeof(float)) {
        Format::store(this->first + i, moments.first[k]);
        Format::store(this->second + i, moments.second[k]);
      } else {
        Bits<Isa> firsts[2];
        Bits<Isa> seconds[2];
        for (std::size_t h = 0; h < 2; ++h) {
          const Bits<Isa> random = noise.next();
          firsts[h] = Format::roundable_bits(moments.first[k][h]) + (random & Bits<Isa>(0xffff));
          seconds[h] = Format::roundable_bits(moments.second[k][h]) + (random >> 16);
        }
        Isa::high_halves(firsts[0], firsts[1]).store_unaligned(this->first + i);
        Isa::high_halves(seconds[0], seconds[1]).store_unaligned(this->second + i);
      }
    }
  }
};

/// A magnitude is rounded to a level: its exponent and three bits of its fraction. A byte holds the
/// level less the block's scale, which puts the block's largest at the top code. The grid of levels
/// is the same for every scale, so a new scale rounds nothing again.
///
/// The first moment has a sign and 16 octaves, and below them becomes zero. The second has 32, and
/// below them is raised to the lowest. Both errors can only make an update smaller.
template <class Isa>
struct Int8Moments : MomentArrays<Isa, std::uint8_t> {
  using Ints = xsimd::batch<std::int32_t, typename Isa::Arch>;
  static constexpr int kDroppedBits = 20;
  /// Of those, the ones in the upper half.
  static constexpr int kShift = kDroppedBits - 16;

  explicit Int8Moments(const Spans& spans)
      : MomentArrays<Isa, std::uint8_t>(spans),
        scales(reinterpret_cast<std::uint16_t*>(spans.moment_scales)) {}

  void load(std::size_t block, MomentBlock<Isa>& moments) const {
    using H = Halves<Isa>;
    const H first_scale(scales[2 * (block / kBlockElements)]);
    const H second_scale(scales[(2 * (block / kBlockElements)) + 1]);
    for (std::size_t k = 0; k < kBlockPairs<Isa>; ++k) {
      const std::size_t i = block + (k * kPairElements<Isa>);
      const H code = Isa::load_u8(this->first + i);
      const H size = code & H(0x7f);
      const H bits = ((size + first_scale) << kShift) | ((code << 8) & H(0x8000));
      moments.first[k] = Isa::widen(xsimd::select(size == H(0), size, bits));
      moments.second[k] = Isa::widen((Isa::load_u8(this->second + i) + second_scale) << kShift);
    }
  }

  template <class Noise>
  void store(std::size_t block, const MomentBlock<Isa>& moments, Noise& noise) const {
    using H = Halves<Isa>;
    H first_levels[kBlockPairs<Isa>];
    H second_levels[kBlockPairs<Isa>];
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kBlockPairs<Isa>; ++k) {
      const Bits<Isa> random[] = {noise.next(), noise.next()};
      first_levels[k] = levels(moments.first[k], random[0] << 16, random[1] << 16);
      second_levels[k] = levels(moments.second[k], random[0], random[1]);
    }
    H first_top = first_levels[0];
    H second_top = second_levels[0];
    for (std::size_t k = 1; k < kBlockPairs<Isa>; ++k) {
      first_top = larger(first_top, first_levels[k]);
      second_top = larger(second_top, second_levels[k]);
    }
    // One reduction finds both scales, as the halves of a lane.
    const Pair<Isa> tops = Isa::join(first_top, second_top);
    const H both = xsimd::ssub(largest_halves(larger(as_halves(tops[0]), as_halves(tops[1]))),
                               as_halves(Bits<Isa>(0x00ff007f)));
    const std::uint32_t pair = xsimd::bitwise_cast<std::uint32_t>(both).first();
    std::uint16_t* const scale = scales + (2 * (block / kBlockElements));
    __builtin_memcpy(scale, &pair, sizeof(pair));
    const auto lanes = xsimd::bitwise_cast<std::uint32_t>(both);
    const H first_scale = Isa::low_halves(lanes, lanes);
    const H second_scale = Isa::high_halves(lanes, lanes);

#pragma GCC unroll 4
    for (std::size_t k = 0; k < kBlockPairs<Isa>; ++k) {
      const std::size_t i = block + (k * kPairElements<Isa>);
      const Pair<Isa>& values = moments.first[k];
      const H sign =
          (Isa::high_halves(bits_of<Isa>(values[0]), bits_of<Isa>(values[1])) >> 8) & H(0x80);
      Isa::store_u8(this->first + i, xsimd::ssub(first_levels[k], first_scale) | sign);
      Isa::store_u8(this->second + i, xsimd::ssub(second_levels[k], second_scale));
    }
  }

  static Halves<Isa> as_halves(auto lanes) { return xsimd::bitwise_cast<std::uint16_t>(lanes); }

  /// Levels are below 2^15, and SSE2 compares only signed halves.
  static Halves<Isa> larger(Halves<Isa> a, Halves<Isa> b) {
    return as_halves(
        xsimd::max(xsimd::bitwise_cast<std::int16_t>(a), xsimd::bitwise_cast<std::int16_t>(b)));
  }

  template <std::size_t distance>
  struct Partner {
    static constexpr std::uint32_t get(std::size_t lane, std::size_t /*lanes*/) {
      return static_cast<std::uint32_t>(lane ^ distance);
    }
  };

  /// Every lane gets the largest lower half and the largest upper half of all lanes.
  template <std::size_t distance = Ints::size / 2>
  static Halves<Isa> largest_halves(Halves<Isa> pairs) {
    if constexpr (distance == 0) {
      return pairs;
    } else {
      const Ints other = xsimd::swizzle(
          xsimd::bitwise_cast<std::int32_t>(pairs),
          xsimd::make_batch_constant<std::uint32_t, Partner<distance>, typename Isa::Arch>());
      return largest_halves<distance / 2>(larger(pairs, as_halves(other)));
    }
  }

  /// Rounds by the top bits of the noise. The minimum keeps a NaN from carrying into the sign.
  static Halves<Isa> levels(const Pair<Isa>& values, Bits<Isa> first_noise,
                            Bits<Isa> second_noise) {
    const auto raised = [](Floats<Isa> value, Bits<Isa> random) {
      const Ints size = xsimd::bitwise_cast<std::int32_t>(value) & Ints(0x7fffffff);
      return xsimd::bitwise_cast<std::uint32_t>(xsimd::min(size, Ints(0x7fc00000))) +
             (random >> (32 - kDroppedBits));
    };
    return Isa::high_halves(raised(values[0], first_noise), raised(values[1], second_noise)) >>
           kShift;
  }

  std::uint16_t* scales;
};

/// Calls `body` with the codec that `spans` calls for.
template <class Isa, class Body>
void with_moment_codec(const Spans& spans, const Body& body) {
  if (spans.state_dtype == StateDType::Int8) {
    body(Int8Moments<Isa>(spans));
  } else if (spans.state_dtype == StateDType::BFloat16) {
    body(FloatMoments<Isa, BFloat16Format<Isa>>(spans));
  } else {
    body(FloatMoments<Isa, Float32Format<Isa>>(spans));
  }
}

}  // namespace hostadam
