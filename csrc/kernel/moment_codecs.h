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
inline constexpr std::size_t kBlockVectors = kBlockElements / Floats<Isa>::size;

template <class Isa>
struct MomentBlock {
  Floats<Isa> first[kBlockVectors<Isa>];
  Floats<Isa> second[kBlockVectors<Isa>];
};

/// 32 bits for each element: the low half rounds the first moment, and the high half the second.
template <class Isa>
class CounterNoise {
 public:
  CounterNoise(std::size_t position, std::uint32_t key) {
    std::uint32_t lanes[Bits<Isa>::size];
    for (std::size_t k = 0; k < Bits<Isa>::size; ++k) lanes[k] = key + spread(position + k);
    start_ = Bits<Isa>::load_unaligned(lanes);
  }

  /// The key alone makes an element's noise uniform from step to step. The mixing is only there to
  /// keep neighbours from rounding in a pattern.
  Bits<Isa> operator()(std::size_t i) const {
    const Bits<Isa> counter = start_ + Bits<Isa>(spread(i));
    const Bits<Isa> mixed = (counter ^ (counter >> 16)) * Bits<Isa>(0x7feb352d);
    return mixed ^ (mixed >> 15);
  }

 private:
  static std::uint32_t spread(std::size_t i) { return static_cast<std::uint32_t>(i) * 0x9e3779b1U; }

  Bits<Isa> start_;
};

/// Half a unit for both moments, which makes truncation round to nearest.
template <class Isa>
struct NoNoise {
  Bits<Isa> operator()(std::size_t /*i*/) const { return Bits<Isa>(0x80008000); }
};

template <class Isa, class Stored>
struct MomentArrays {
  explicit MomentArrays(const Spans& spans)
      : first(static_cast<Stored*>(spans.exp_avg)),
        second(static_cast<Stored*>(spans.exp_avg_sq)) {}

  template <std::size_t distance>
  void prefetch(std::size_t block) const {
    prefetch_block<Isa, distance>(first + block);
    prefetch_block<Isa, distance>(second + block);
  }

  Stored* first;
  Stored* second;
};

template <class Isa, class Format>
struct FloatMoments : MomentArrays<Isa, typename Format::Stored> {
  using MomentArrays<Isa, typename Format::Stored>::MomentArrays;

  void load(std::size_t block, MomentBlock<Isa>& moments) const {
    for (std::size_t k = 0; k < kBlockVectors<Isa>; ++k) {
      moments.first[k] = Format::load(this->first + block + (k * Floats<Isa>::size));
      moments.second[k] = Format::load(this->second + block + (k * Floats<Isa>::size));
    }
  }

  template <class Noise>
  void store(std::size_t block, const MomentBlock<Isa>& moments,
             [[maybe_unused]] const Noise& noise) const {
    for (std::size_t k = 0; k < kBlockVectors<Isa>; ++k) {
      const std::size_t i = block + (k * Floats<Isa>::size);
      if constexpr (sizeof(typename Format::Stored) == sizeof(float)) {
        Format::store(this->first + i, moments.first[k]);
        Format::store(this->second + i, moments.second[k]);
      } else {
        const Bits<Isa> random = noise(i);
        const Bits<Isa> first_bits = Format::roundable_bits(moments.first[k]);
        const Bits<Isa> second_bits = Format::roundable_bits(moments.second[k]);
        store_high<Isa>(this->first + i, first_bits + (random & Bits<Isa>(0xffff)));
        store_high<Isa>(this->second + i, second_bits + (random >> 16));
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
  using Levels = xsimd::batch<std::int32_t, typename Isa::Arch>;
  static constexpr int kDroppedBits = 20;

  explicit Int8Moments(const Spans& spans)
      : MomentArrays<Isa, std::uint8_t>(spans), scales(spans.moment_scales) {}

  void load(std::size_t block, MomentBlock<Isa>& moments) const {
    std::int32_t pair = 0;
    __builtin_memcpy(&pair, scales + (2 * (block / kBlockElements)), sizeof(pair));
    const Levels first_scale = Levels(pair) & Levels(0xffff);
    const Levels second_scale = Levels(pair) >> 16;
    for (std::size_t k = 0; k < kBlockVectors<Isa>; ++k) {
      const std::size_t i = block + (k * Floats<Isa>::size);
      const auto first_code = xsimd::bitwise_cast<std::int32_t>(Isa::load_u8(this->first + i));
      const auto second_code = xsimd::bitwise_cast<std::int32_t>(Isa::load_u8(this->second + i));
      const Levels size = first_code & Levels(0x7f);
      const Levels bits = ((size + first_scale) << kDroppedBits) | ((first_code ^ size) << 24);
      moments.first[k] = xsimd::bitwise_cast<float>(xsimd::select(size == Levels(0), size, bits));
      moments.second[k] = xsimd::bitwise_cast<float>((second_code + second_scale) << kDroppedBits);
    }
  }

  template <class Noise>
  void store(std::size_t block, const MomentBlock<Isa>& moments, const Noise& noise) const {
    Levels first_levels[kBlockVectors<Isa>];
    Levels second_levels[kBlockVectors<Isa>];
    Levels first_top(0x7f);
    Levels second_top(0xff);
    for (std::size_t k = 0; k < kBlockVectors<Isa>; ++k) {
      const Bits<Isa> random = noise(block + (k * Floats<Isa>::size));
      first_levels[k] = level(moments.first[k], random << 16);
      second_levels[k] = level(moments.second[k], random);
      first_top = xsimd::max(first_top, first_levels[k]);
      second_top = xsimd::max(second_top, second_levels[k]);
    }
    // One reduction finds both scales, as the halves of a lane.
    const Levels both = largest_halves(first_top | (second_top << 16)) - Levels(0x00ff007f);
    const std::int32_t pair = both.first();
    __builtin_memcpy(scales + (2 * (block / kBlockElements)), &pair, sizeof(pair));
    const Levels first_scale = both & Levels(0xffff);
    const Levels second_scale = both >> 16;

    for (std::size_t k = 0; k < kBlockVectors<Isa>; ++k) {
      const std::size_t i = block + (k * Floats<Isa>::size);
      const Levels sign =
          (xsimd::bitwise_cast<std::int32_t>(moments.first[k]) >> 24) & Levels(0x80);
      const Levels first_code = xsimd::max(first_levels[k] - first_scale, Levels(0)) | sign;
      const Levels second_code = xsimd::max(second_levels[k] - second_scale, Levels(0));
      Isa::store_u8(this->first + i, xsimd::bitwise_cast<std::uint32_t>(first_code));
      Isa::store_u8(this->second + i, xsimd::bitwise_cast<std::uint32_t>(second_code));
    }
  }

  template <std::size_t distance>
  struct Partner {
    static constexpr std::uint32_t get(std::size_t lane, std::size_t /*lanes*/) {
      return static_cast<std::uint32_t>(lane ^ distance);
    }
  };

  /// Every lane gets the largest lower half and the largest upper half of all lanes.
  template <std::size_t distance = Levels::size / 2>
  static Levels largest_halves(Levels pairs) {
    if constexpr (distance == 0) {
      return pairs;
    } else {
      const Levels other = xsimd::swizzle(
          pairs,
          xsimd::make_batch_constant<std::uint32_t, Partner<distance>, typename Isa::Arch>());
      return largest_halves<distance / 2>(xsimd::bitwise_cast<std::int32_t>(xsimd::max(
          xsimd::bitwise_cast<std::int16_t>(pairs), xsimd::bitwise_cast<std::int16_t>(other))));
    }
  }

  /// Rounds by the top bits of `random`. The minimum keeps a NaN from carrying into the sign.
  static Levels level(Floats<Isa> value, Bits<Isa> random) {
    const auto size = xsimd::min(xsimd::bitwise_cast<std::int32_t>(value) & Levels(0x7fffffff),
                                 Levels(0x7fc00000));
    return (size + xsimd::bitwise_cast<std::int32_t>(random >> (32 - kDroppedBits))) >>
           kDroppedBits;
  }

  std::int16_t* scales;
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
