#include <emmintrin.h>

#include "kernel/vector_loops.h"

namespace hostadam {
namespace {

struct Sse2 {
  using Arch = xsimd::sse2;
  using Ints = xsimd::batch<std::int32_t, Arch>;
  using Reals = xsimd::batch<float, Arch>;
  using Doubles = xsimd::batch<double, Arch>;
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
  static Halves even_halves(__m128i a, __m128i b) {
    return _mm_or_si128(_mm_and_si128(a, _mm_set1_epi32(0xffff)), _mm_slli_epi32(b, 16));
  }
  static Halves odd_halves(__m128i a, __m128i b) {
    return _mm_or_si128(_mm_srli_epi32(a, 16), _mm_andnot_si128(_mm_set1_epi32(0xffff), b));
  }

  static Halves load_u8(const std::uint8_t* data) {
    return _mm_unpacklo_epi8(_mm_loadu_si64(data), _mm_setzero_si128());
  }
  static Halves load_i8(const std::uint8_t* data) {
    return _mm_srai_epi16(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadu_si64(data)), 8);
  }
  static void store_u8(std::uint8_t* to, __m128i a) { _mm_storeu_si64(to, _mm_packus_epi16(a, a)); }

  /// Fused multiply-add in software. A product of floats is exact in double precision, and a sum
  /// that is rounded to odd there rounds to the same float as the exact sum. Inlining it
  /// would make this file several times slower to compile.
  [[gnu::noinline]] static Reals fma(Reals a, Reals b, Reals c) {
    const auto lower = [](__m128 x, __m128 y, __m128 z) {
      const Doubles product = Doubles(_mm_cvtps_pd(x)) * Doubles(_mm_cvtps_pd(y));
      return _mm_cvtpd_ps(sum_rounded_to_odd(product, _mm_cvtps_pd(z)));
    };
    return _mm_movelh_ps(lower(a, b, c),
                         lower(_mm_movehl_ps(a, a), _mm_movehl_ps(b, b), _mm_movehl_ps(c, c)));
  }

  /// Truncates the exact sum toward zero, and sets its last bit if that lost anything.
  static Doubles sum_rounded_to_odd(Doubles a, Doubles b) {
    // Knuth's two-sum. The error of a sum that is not finite is NaN, which fails both comparisons.
    const Doubles sum = a + b;
    const Doubles from_b = sum - a;
    const Doubles error = (a - (sum - from_b)) + (b - from_b);
    const Doubles outward = error ^ (sum & Doubles(-0.0));
    const __m128i too_large = _mm_castpd_si128(outward < Doubles(0.0));
    const __m128i inexact = _mm_or_si128(too_large, _mm_castpd_si128(outward > Doubles(0.0)));
    const __m128i truncated = _mm_add_epi64(_mm_castpd_si128(sum), too_large);
    return _mm_castsi128_pd(_mm_or_si128(truncated, _mm_srli_epi64(inexact, 63)));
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
