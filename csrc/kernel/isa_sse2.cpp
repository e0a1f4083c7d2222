#include <emmintrin.h>

#include "kernel/vector_loops.h"

namespace hostadam {
namespace {

struct Sse2 {
  using Arch = xsimd::sse2;
  using Ints = xsimd::batch<std::int32_t, Arch>;
  using Reals = xsimd::batch<float, Arch>;
  using Halves = xsimd::batch<std::uint16_t, Arch>;
  using Pair = std::array<xsimd::batch<float, Arch>, 2>;

  static Pair widen(__m128i high) { return join(_mm_setzero_si128(), high); }
  static Pair join(__m128i low, __m128i high) {
    return {_mm_castsi128_ps(_mm_unpacklo_epi16(low, high)),
            _mm_castsi128_ps(_mm_unpackhi_epi16(low, high))};
  }
  static Halves low_halves(__m128i a, __m128i b) {
    return high_halves(_mm_slli_epi32(a, 16), _mm_slli_epi32(b, 16));
  }
  static Halves high_halves(__m128i a, __m128i b) {
    // The pack saturates as signed, so the halves are sign-extended first.
    return _mm_packs_epi32(_mm_srai_epi32(a, 16), _mm_srai_epi32(b, 16));
  }

  static Halves load_u8(const std::uint8_t* data) {
    return _mm_unpacklo_epi8(_mm_loadu_si64(data), _mm_setzero_si128());
  }
  static void store_u8(std::uint8_t* data, __m128i bytes) {
    _mm_storeu_si64(data, _mm_packus_epi16(bytes, bytes));
  }

  // fp16 in software. No fp32 subnormal arises on the way, so flushing them changes nothing.
  static constexpr int kDroppedBits = 23 - 10;
  static constexpr int kRebias = (127 - 15) << 23;
  static constexpr int kHalfInfinity = 0x7c00;

  static Reals load_f16(const std::uint16_t* data) {
    const Ints half = _mm_unpacklo_epi16(_mm_loadu_si64(data), _mm_setzero_si128());
    const Ints magnitude = half & Ints(0x7fff);
    const Ints normal = (magnitude << kDroppedBits) + kRebias;
    const auto subnormal = xsimd::bitwise_cast<std::int32_t>(xsimd::to_float(magnitude) * 0x1p-24F);
    Ints bits = xsimd::select(magnitude < Ints(0x0400), subnormal, normal);
    bits = xsimd::select(magnitude >= Ints(kHalfInfinity), normal | Ints(0x7f800000), bits);
    return xsimd::bitwise_cast<float>(bits | ((half ^ magnitude) << 16));
  }

  static void store_f16(std::uint16_t* data, Reals value) {
    const Reals size = xsimd::abs(value);
    const auto magnitude = xsimd::bitwise_cast<std::int32_t>(size);
    const Ints odd = (magnitude >> kDroppedBits) & Ints(1);
    const Ints normal = (magnitude - kRebias + 0x0fff + odd) >> kDroppedBits;
    const Ints subnormal = _mm_cvtps_epi32(size * 0x1p24F);
    Ints half = xsimd::select(xsimd::batch_bool_cast<std::int32_t>(size < Reals(0x1p-14F)),
                              subnormal, xsimd::min(normal, Ints(kHalfInfinity)));
    half = xsimd::select(magnitude > Ints(0x7f800000), Ints(0x7e00), half);
    const Ints sign = (xsimd::bitwise_cast<std::int32_t>(value) >> 16) & Ints(0x8000);
    _mm_storeu_si64(data, low_halves(half | sign, half));
  }
};

}  // namespace

constinit const InstructionSet kSse2 = instruction_set<Sse2>("sse2");

}  // namespace hostadam
