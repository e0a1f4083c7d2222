#pragma once

// The vector types, and the operations that must give the same bits on every instruction set.
//
// `Isa` is a type local to one isa_*.cpp, which gives everything here internal linkage: the linker
// can never swap in a copy built for a wider instruction set. It names an xsimd architecture and
// adds the conversions that xsimd lacks:
//
//   join(low, high), widen(high)     from 16-bit halves to a Pair, keeping the order of elements
//   low_halves, high_halves          from a Pair's bits back to halves
//   even_halves, odd_halves          the even or odd 16-bit lanes of two vectors, alternating
//   load_i8, load_u8, store_u8       between bytes and 16-bit lanes
//   load_f16, store_f16              between fp16 and fp32
//
// It may also replace `fma`, `sqrt` and `divide` where xsimd's are not exact, and `zip`,
// `has_nan` and `store_both_u8` where it has faster ones.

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
using BitPair = std::array<Bits<Isa>, 2>;
template <class Isa>
inline constexpr std::size_t kPairElements = Halves<Isa>::size;
template <class Isa>
inline constexpr std::size_t kBlockPairs = kBlockElements / kPairElements<Isa>;

template <class Isa>
Bits<Isa> bits_of(Floats<Isa> value) {
  return xsimd::bitwise_cast<std::uint32_t>(value);
}

template <class Isa>
Halves<Isa> halves_of(auto lanes) {
  return xsimd::bitwise_cast<std::uint16_t>(lanes);
}

/// Broadcasts a constant that a loop uses. GCC would otherwise build it again from a scalar
/// register in every iteration.
template <class Vector>
[[gnu::always_inline]] inline Vector constant(typename Vector::value_type value) {
  Vector lanes(value);
#ifdef __x86_64__
  asm("" : "+v"(lanes.data));
#endif
  return lanes;
}

/// An instruction set whose Pair holds the even elements and then the odd ones. A 16-bit value then
/// widens within its own 32-bit lane, with no shuffle across the vector. Arrays of fp32 and fp16
/// load in plain order, so this order is only for loops that have neither.
template <class Isa>
struct EvenOdd : Isa {
  static Pair<Isa> widen(Halves<Isa> high) {
    const auto both = xsimd::bitwise_cast<std::uint32_t>(high);
    return {xsimd::bitwise_cast<float>(both << 16),
            xsimd::bitwise_cast<float>(both & constant<Bits<Isa>>(0xffff0000))};
  }
  static Pair<Isa> join(Halves<Isa> low, Halves<Isa> high) {
    return {xsimd::bitwise_cast<float>(Isa::even_halves(low, high)),
            xsimd::bitwise_cast<float>(Isa::odd_halves(low, high))};
  }
  static Halves<Isa> low_halves(Bits<Isa> even, Bits<Isa> odd) {
    return Isa::even_halves(halves_of<Isa>(even), halves_of<Isa>(odd));
  }
  static Halves<Isa> high_halves(Bits<Isa> even, Bits<Isa> odd) {
    return Isa::odd_halves(halves_of<Isa>(even), halves_of<Isa>(odd));
  }
};

template <class Isa>
inline constexpr bool kIsEvenOdd = false;
template <class Isa>
inline constexpr bool kIsEvenOdd<EvenOdd<Isa>> = true;

/// Takes the lanes of two vectors in turn.
template <class Isa>
BitPair<Isa> zip(Bits<Isa> a, Bits<Isa> b) {
  if constexpr (requires { Isa::zip(a, b); }) {
    return Isa::zip(a, b);
  } else {
    return {xsimd::zip_lo(a, b), xsimd::zip_hi(a, b)};
  }
}

/// Puts one value for each even element and one for each odd element in the order of a Pair.
template <class Isa>
BitPair<Isa> in_pair_order(Bits<Isa> even, Bits<Isa> odd) {
  return kIsEvenOdd<Isa> ? BitPair<Isa>{even, odd} : zip<Isa>(even, odd);
}

/// Computes a * b + c with one rounding. Where the CPU cannot, xsimd would round twice.
template <class Isa>
Floats<Isa> multiply_add(Floats<Isa> a, Floats<Isa> b, Floats<Isa> c) {
  if constexpr (requires { Isa::fma(a, b, c); }) {
    return Isa::fma(a, b, c);
  } else {
    return xsimd::fma(a, b, c);
  }
}

/// Computes numerator / (sqrt(square) * scale + eps), with the root and the quotient correctly
/// rounded.
template <class Isa>
Floats<Isa> over_root(Floats<Isa> numerator, Floats<Isa> square, float scale, float eps) {
  if constexpr (requires { Isa::sqrt(square); }) {
    return Isa::divide(numerator, multiply_add<Isa>(Isa::sqrt(square), scale, eps));
  } else {
    return numerator / multiply_add<Isa>(xsimd::sqrt(square), scale, eps);
  }
}

/// Replaces every NaN with the one that has no sign and no payload. Rounding would carry a full
/// payload, as CUDA makes them, over into zero, and CPUs differ in which NaN they pass on.
template <class Isa>
Pair<Isa> with_plain_nans(const Pair<Isa>& values) {
  const auto plain = xsimd::bitwise_cast<float>(Bits<Isa>(0x7fc00000));
  return {xsimd::select(xsimd::isnan(values[0]), plain, values[0]),
          xsimd::select(xsimd::isnan(values[1]), plain, values[1])};
}

/// Whether any lane of the two vectors is a NaN.
template <class Isa>
bool has_nan(const Pair<Isa>& values) {
  if constexpr (requires { Isa::has_nan(values); }) {
    return Isa::has_nan(values);
  } else {
    return xsimd::any(xsimd::isnan(values[0]) | xsimd::isnan(values[1]));
  }
}

/// Stores the 16-bit lanes of two vectors, none above 255, as two arrays of bytes.
template <class Isa>
void store_both_u8(std::uint8_t* to_a, Halves<Isa> a, std::uint8_t* to_b, Halves<Isa> b) {
  if constexpr (requires { Isa::store_both_u8(to_a, a, to_b, b); }) {
    Isa::store_both_u8(to_a, a, to_b, b);
  } else {
    Isa::store_u8(to_a, a);
    Isa::store_u8(to_b, b);
  }
}

/// Clears the lanes in which `keep` is false. Where a mask is a vector, this is cheaper than a
/// select.
template <class Isa>
Halves<Isa> only_where(xsimd::batch_bool<std::int16_t, typename Isa::Arch> keep,
                       Halves<Isa> value) {
  const auto mask = xsimd::batch_bool_cast<std::uint16_t>(keep);
  if constexpr (sizeof(mask) == sizeof(value)) {
    return value & Halves<Isa>(mask.data);
  } else {
    return xsimd::select(mask, value, Halves<Isa>(0));
  }
}

}  // namespace hostadam
