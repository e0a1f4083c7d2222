#pragma once

// How each storage format is widened to fp32 lanes and narrowed again.
//
// `Isa` is a type local to one isa_*.cpp, which gives everything here internal linkage: the linker
// can never swap in a copy built for a wider instruction set. It names an xsimd architecture and
// adds the conversions that xsimd lacks: a load and a store for each of u8, u16 and f16.

#include <cstddef>
#include <cstdint>
#include <xsimd/xsimd.hpp>

#include "kernel/instruction_set.h"

namespace hostadam {

template <class Isa>
using Floats = xsimd::batch<float, typename Isa::Arch>;
template <class Isa>
using Bits = xsimd::batch<std::uint32_t, typename Isa::Arch>;

inline constexpr std::size_t kCacheLineBytes = 64;

/// Requests the cache lines of the block that starts `distance` elements after `data`.
template <class Isa, std::size_t distance, class T>
void prefetch_block(const T* data) {
  // An integer, since the address may lie past the array; a prefetch never faults.
  const auto ahead = reinterpret_cast<std::uintptr_t>(data) + (distance * sizeof(T));
  for (std::size_t byte = 0; byte < kBlockElements * sizeof(T); byte += kCacheLineBytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
  }
}

/// 16-bit values as the upper halves of their lanes. An instruction set may have a shorter way.
template <class Isa>
Bits<Isa> load_high(const std::uint16_t* data) {
  if constexpr (requires { Isa::load_high(data); }) {
    return Isa::load_high(data);
  } else {
    return Isa::load_u16(data) << 16;
  }
}

template <class Isa>
void store_high(std::uint16_t* data, Bits<Isa> bits) {
  if constexpr (requires { Isa::store_high(data, bits); }) {
    Isa::store_high(data, bits);
  } else {
    Isa::store_u16(data, bits >> 16);
  }
}

template <class Isa>
struct Float32Format {
  using Stored = float;
  static Floats<Isa> load(const float* data) { return Floats<Isa>::load_unaligned(data); }
  static void store(float* data, Floats<Isa> value) { value.store_unaligned(data); }
};

template <class Isa>
struct BFloat16Format {
  using Stored = std::uint16_t;

  static Floats<Isa> load(const Stored* data) {
    return xsimd::bitwise_cast<float>(load_high<Isa>(data));
  }

  /// Ties go to even, as in torch's cast.
  static void store(Stored* data, Floats<Isa> value) {
    const Bits<Isa> bits = roundable_bits(value);
    store_high<Isa>(data, bits + Bits<Isa>(0x7fff) + ((bits >> 16) & Bits<Isa>(1)));
  }

  /// Rounding would carry a NaN with a full payload, as CUDA makes them, over into zero.
  static Bits<Isa> roundable_bits(Floats<Isa> value) {
    const auto plain_nan = xsimd::bitwise_cast<float>(Bits<Isa>(0x7fc00000));
    return xsimd::bitwise_cast<std::uint32_t>(xsimd::select(xsimd::isnan(value), plain_nan, value));
  }
};

template <class Isa>
struct Float16Format {
  using Stored = std::uint16_t;
  static Floats<Isa> load(const Stored* data) { return Isa::load_f16(data); }
  static void store(Stored* data, Floats<Isa> value) { Isa::store_f16(data, value); }
};

/// Calls `body` with the format that stores `dtype`.
template <class Isa, class Body>
auto with_format(DType dtype, const Body& body) {
  if (dtype == DType::BFloat16) return body(BFloat16Format<Isa>{});
  if (dtype == DType::Float16) return body(Float16Format<Isa>{});
  return body(Float32Format<Isa>{});
}

}  // namespace hostadam
