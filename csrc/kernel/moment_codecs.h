#pragma once

// How the two moments are stored. A codec loads and stores one Pair at a time, and is told to
// finish after each tile of elements. The values that it is given to store have only plain NaNs.

#include <cstddef>
#include <cstdint>
#include <xsimd/xsimd.hpp>

#include "kernel/formats.h"
#include "kernel/instruction_set.h"
#include "kernel/lanes.h"
#include "kernel/noise.h"

namespace hostadam {

/// A tile has as many blocks as a vector has 32-bit lanes, so its int8 scales fill one vector.
template <class Isa>
inline constexpr std::size_t kTileBlocks = Bits<Isa>::size;
template <class Isa>
inline constexpr std::size_t kTileElements = kTileBlocks<Isa> * kBlockElements;

template <class Isa>
struct Moments {
  Pair<Isa> first;
  Pair<Isa> second;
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
  static constexpr int kDroppedBits = 16;
  struct Tile {};

  [[nodiscard]] Moments<Isa> load(std::size_t block, std::size_t pair) const {
    const std::size_t i = block + (pair * kPairElements<Isa>);
    return {Format::load(this->first + i), Format::load(this->second + i)};
  }

  void store(std::size_t i, const Moments<Isa>& moments, [[maybe_unused]] auto& noise,
             Tile& /*tile*/, std::size_t /*offset*/) const {
    if constexpr (sizeof(typename Format::Stored) == sizeof(float)) {
      Format::store(this->first + i, moments.first);
      Format::store(this->second + i, moments.second);
    } else {
      const BitPair<Isa> random = noise.next();
      truncated<Isa>(moments.first, random).store_unaligned(this->first + i);
      truncated<Isa>(moments.second, random).store_unaligned(this->second + i);
    }
  }

  void finish(Tile& /*tile*/, std::size_t /*start*/, std::size_t /*count*/) const {}
};

/// A magnitude is rounded to a level: its exponent and three bits of its fraction. A byte holds the
/// level less the block's scale, which puts the block's largest at the top code. The grid of levels
/// is the same for every scale, so a new scale rounds nothing again.
///
/// The first moment has a sign and 16 octaves, and below them becomes zero. The second has 32, and
/// below them is raised to the lowest. Both errors can only make an update smaller.
template <class Isa>
class Int8Moments : public MomentArrays<Isa, std::uint8_t> {
  using H = Halves<Isa>;

 public:
  static constexpr int kDroppedBits = 20;

  /// The rounded moments wait here until the scales of their blocks are known.
  struct Tile {
    using Lanes = std::uint16_t[kTileElements<Isa>];
    /// Only the top bit of each counts.
    alignas(H) Lanes signs;
    alignas(H) Lanes first_levels;
    alignas(H) Lanes second_levels;
  };

  explicit Int8Moments(const Spans& spans)
      : MomentArrays<Isa, std::uint8_t>(spans),
        scales_(reinterpret_cast<std::uint16_t*>(spans.moment_scales)) {}

  [[nodiscard]] Moments<Isa> load(std::size_t block, std::size_t pair) const {
    const std::size_t i = block + (pair * kPairElements<Isa>);
    const std::uint16_t* const scales = scales_of(block);
    // The sign extends to bit 11, just above the level.
    const H code = Isa::load_i8(this->first + i);
    const H levels = (code & constant<H>(0x087f)) + H(scales[0]);
    const auto size = xsimd::bitwise_cast<std::int16_t>(code & constant<H>(0x7f));
    return {values_of(only_where<Isa>(size > SignedHalves<Isa>(0), levels)),
            values_of(Isa::load_u8(this->second + i) + H(scales[1]))};
  }

  /// The second moment must not be negative.
  void store(std::size_t /*i*/, const Moments<Isa>& moments, auto& noise, Tile& tile,
             std::size_t offset) const {
    const BitPair<Isa> random = noise.next();
    const H rounded = truncated<Isa>(moments.first, random);
    rounded.store_aligned(tile.signs + offset);
    ((rounded & constant<H>(0x7fff)) >> kShift).store_aligned(tile.first_levels + offset);
    (truncated<Isa>(moments.second, random) >> kShift).store_aligned(tile.second_levels + offset);
  }

  /// Writes the scales and the codes of the `count` elements from `start` on.
  void finish(Tile& tile, std::size_t start, std::size_t count) const {
    for (std::size_t offset = count; offset < kTileElements<Isa>; offset += H::size) {
      H(0).store_aligned(tile.first_levels + offset);
      H(0).store_aligned(tile.second_levels + offset);
    }
    alignas(H) std::uint16_t found[H::size];
    xsimd::ssub(largest_levels(tile), halves_of<Isa>(Bits<Isa>(0x00ff007f))).store_aligned(found);

    for (std::size_t block = 0; block < count; block += kBlockElements) {
      const std::uint16_t* const scales = found + (block / (kBlockElements / 2));
      const H first_scale(scales[0]);
      const H second_scale(scales[1]);
      __builtin_memcpy(scales_of(start + block), scales, 2 * sizeof(*scales));
#pragma GCC unroll 4
      for (std::size_t pair = 0; pair < kBlockPairs<Isa>; ++pair) {
        const std::size_t offset = block + (pair * H::size);
        const H sign = (H::load_aligned(tile.signs + offset) >> 8) & constant<H>(0x80);
        store_both_u8<Isa>(
            this->first + start + offset,
            xsimd::ssub(H::load_aligned(tile.first_levels + offset), first_scale) | sign,
            this->second + start + offset,
            xsimd::ssub(H::load_aligned(tile.second_levels + offset), second_scale));
      }
    }
  }

 private:
  /// This many of the dropped bits lie in a float's upper half.
  static constexpr int kShift = kDroppedBits - 16;

  [[nodiscard]] std::uint16_t* scales_of(std::size_t block) const {
    return scales_ + (block / (kBlockElements / 2));
  }

  static Pair<Isa> values_of(H levels) {
    if constexpr (kIsEvenOdd<Isa>) {
      // One multiplication shifts the odd halves and clears the even ones.
      const H factors = halves_of<Isa>(constant<Bits<Isa>>(1U << kDroppedBits));
      return {
          xsimd::bitwise_cast<float>(xsimd::bitwise_cast<std::uint32_t>(levels) << kDroppedBits),
          xsimd::bitwise_cast<float>(levels * factors)};
    } else {
      return Isa::widen(levels << kShift);
    }
  }

  /// Levels are below 2^15, and SSE2 compares only signed halves.
  static H larger(auto a, auto b) {
    return halves_of<Isa>(
        xsimd::max(xsimd::bitwise_cast<std::int16_t>(a), xsimd::bitwise_cast<std::int16_t>(b)));
  }

  static H largest_of_block(const std::uint16_t* levels) {
    H largest = H::load_aligned(levels);
    for (std::size_t i = H::size; i < kBlockElements; i += H::size) {
      largest = larger(largest, H::load_aligned(levels + i));
    }
    return largest;
  }

  /// Gives 32-bit lane b the largest first and second level of block b. Each round of the recursion
  /// merges two vectors into one, so that all the blocks share the work of a reduction.
  template <std::size_t block = 0, std::size_t stride = 1>
  static H largest_levels(const Tile& tile) {
    if constexpr (stride == kTileBlocks<Isa>) {
      const H first = largest_of_block(tile.first_levels + (block * kBlockElements));
      const H second = largest_of_block(tile.second_levels + (block * kBlockElements));
      return larger(Isa::even_halves(first, second), Isa::odd_halves(first, second));
    } else {
      const BitPair<Isa> both = zip<Isa>(
          xsimd::bitwise_cast<std::uint32_t>(largest_levels<block, 2 * stride>(tile)),
          xsimd::bitwise_cast<std::uint32_t>(largest_levels<block + stride, 2 * stride>(tile)));
      return larger(both[0], both[1]);
    }
  }

  std::uint16_t* scales_;
};

/// Calls `body` with the codec of a format other than fp32.
template <class Isa, class Body>
void with_reduced_codec(const Spans& spans, const Body& body) {
  if (spans.state_dtype == StateDType::Int8) {
    body(Int8Moments<Isa>(spans));
  } else {
    body(FloatMoments<Isa, BFloat16Format<Isa>>(spans));
  }
}

/// Calls `body` with the codec that `spans` calls for.
template <class Isa, class Body>
void with_moment_codec(const Spans& spans, const Body& body) {
  if (spans.state_dtype == StateDType::Float32) {
    body(FloatMoments<Isa, Float32Format<Isa>>(spans));
  } else {
    with_reduced_codec<Isa>(spans, body);
  }
}

/// Stores `count` elements through `codec`. `begin_block(block)` runs before each block, and
/// `moments_of(block, pair)` gives the values of each of its Pairs.
template <class Isa, class Codec>
void store_moments(const Codec& codec, std::size_t count, auto noise, const auto& begin_block,
                   const auto& moments_of) {
  typename Codec::Tile tile;
  for (std::size_t start = 0; start < count; start += kTileElements<Isa>) {
    const std::size_t length =
        count - start < kTileElements<Isa> ? count - start : kTileElements<Isa>;
    for (std::size_t block = 0; block < length; block += kBlockElements) {
      begin_block(start + block);
#pragma GCC unroll 4
      for (std::size_t pair = 0; pair < kBlockPairs<Isa>; ++pair) {
        const std::size_t offset = block + (pair * kPairElements<Isa>);
        codec.store(start + offset, moments_of(start + block, pair), noise, tile, offset);
      }
    }
    codec.finish(tile, start, length);
  }
}

}  // namespace hostadam
