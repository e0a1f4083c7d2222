#pragma once

// How each storage format is widened to fp32 lanes and narrowed again.
//
// `Isa` is a type local to one isa_*.cpp, which gives everything here internal linkage: the linker
// can never swap in a copy built for a wider instruction set. It names an xsimd architecture and
// adds the conversions that xsimd lacks: between two vectors of 32-bit lanes and their 16-bit
// halves, and a load and a store for each of u8 and f16.

#include <array>
#include <cstddef>
#include <cstdint>
#include <xsimd/xsimd.hpp>

#include "kernel/instruction_set.h"

namespace hostadam {

template <class Isa>
using Floats = xsimd::batch<float, typename Isa::Arch>;
template <class Isa>
using Bits = xsimd::batch<std::uint32_t, typename Isa::Arch>;
template <class Isa>
using Halves = xsimd::batch<std::uint16_t, typename Isa::Arch>;
template <class Isa>
using SignedHalves = xsimd::batch<std::int16_t, typename Isa::Arch>;

/// The loops take as many elements at a time as a vector has 16-bit lanes, so that integer work on
/// the narrow formats is done once for two vectors of floats.
template <class Isa>
using Pair = std::array<Floats<Isa>, 2>;
template <class Isa>
inline constexpr std::size_t kPairElements = Halves<Isa>::size;
template <class Isa>
inline constexpr std::size_t kBlockPairs = kBlockElements / kPairElements<Isa>;

template <class Isa>
Bits<Isa> bits_of(Floats<Isa> value) {
  return xsimd::bitwise_cast<std::uint32_t>(value);
}

inline constexpr std::size_t kCacheLineBytes = 64;
/// Tuned on Zen 5, for every array alike.
inline constexpr std::size_t kPrefetchBytes = 2560;

/// Requests the cache lines of a block that lies some way after `data`.
template <class Isa, class T>
void prefetch_block(const T* data) {
  // An integer, since the address may lie past the array; a prefetch never faults.
  const auto ahead = reinterpret_cast<std::uintptr_t>(data) + kPrefetchBytes;
  for (std::size_t byte = 0; byte < kBlockElements * sizeof(T); byte += kCacheLineBytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
  }
  // GCC deletes a call of a function whose only effect is a prefetch.
  asm volatile("");
}

template <class Isa>
struct Float32Format {
  using Stored = float;

  static Pair<Isa> load(const float* data) {
    return {Floats<Isa>::load_unaligned(data),
            Floats<Isa>::load_unaligned(data + Floats<Isa>::size)};
  }
  static void store(float* data, const Pair<Isa>& values) {
    values[0].store_unaligned(data);
    values[1].store_unaligned(data + Floats<Isa>::size);
  }
};

template <class Isa>
struct BFloat16Format {
  using Stored = std::uint16_t;

  static Pair<Isa> load(const Stored* data) {
    return Isa::widen(Halves<Isa>::load_unaligned(data));
  }

  /// Ties go to even, as in torch's cast.
  static void store(Stored* data, const Pair<Isa>& values) {
    const auto rounded = [](Floats<Isa> value) {
      const Bits<Isa> bits = roundable_bits(value);
      return bits + Bits<Isa>(0x7fff) + ((bits >> 16) & Bits<Isa>(1));
    };
    Isa::high_halves(rounded(values[0]), rounded(values[1])).store_unaligned(data);
  }

  /// Rounding would carry a NaN with a full payload, as CUDA makes them, over into zero.
  static Bits<Isa> roundable_bits(Floats<Isa> value) {
    const auto plain_nan = xsimd::bitwise_cast<float>(Bits<Isa>(0x7fc00000));
    return bits_of<Isa>(xsimd::select(xsimd::isnan(value), plain_nan, value));
  }
};

template <class Isa>
struct Float16Format {
  using Stored = std::uint16_t;

  static Pair<Isa> load(const Stored* data) {
    return {Isa::load_f16(data), Isa::load_f16(data + Floats<Isa>::size)};
  }
  static void store(Stored* data, const Pair<Isa>& values) {
    Isa::store_f16(data, values[0]);
    Isa::store_f16(data + Floats<Isa>::size, values[1]);
  }
};

/// Calls `body` with the format that stores `dtype`.
template <class Isa, class Body>
auto with_format(DType dtype, const Body& body) {
  if (dtype == DType::BFloat16) return body(BFloat16Format<Isa>{});
  if (dtype == DType::Float16) return body(Float16Format<Isa>{});
  return body(Float32Format<Isa>{});
}

}  // namespace hostadam
