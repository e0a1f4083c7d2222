#include <immintrin.h>

#include "kernel/vector_loops.h"

namespace hostadam {
namespace {

struct Avx2 {
  using Arch = xsimd::fma3<xsimd::avx2>;
  using Halves = xsimd::batch<std::uint16_t, Arch>;
  using Pair = std::array<xsimd::batch<float, Arch>, 2>;

  /// Unpacking and packing work within each 128 bits, which this makes up for.
  static __m256i swap_middle(__m256i quarters) { return _mm256_permute4x64_epi64(quarters, 0xd8); }
  static Pair unpack(__m256i low, __m256i high) {
    return {_mm256_castsi256_ps(_mm256_unpacklo_epi16(low, high)),
            _mm256_castsi256_ps(_mm256_unpackhi_epi16(low, high))};
  }

  static Pair widen(__m256i high) { return unpack(_mm256_setzero_si256(), swap_middle(high)); }
  static Pair join(__m256i low, __m256i high) {
    return unpack(swap_middle(low), swap_middle(high));
  }
  static Halves low_halves(__m256i a, __m256i b) {
    // The pack saturates, so the upper halves are cleared first.
    const __m256i mask = _mm256_set1_epi32(0xffff);
    return swap_middle(_mm256_packus_epi32(_mm256_and_si256(a, mask), _mm256_and_si256(b, mask)));
  }
  static Halves high_halves(__m256i a, __m256i b) {
    return swap_middle(_mm256_packus_epi32(_mm256_srli_epi32(a, 16), _mm256_srli_epi32(b, 16)));
  }
  static Halves even_halves(__m256i a, __m256i b) {
    return _mm256_blend_epi16(a, _mm256_slli_epi32(b, 16), 0xaa);
  }
  static Halves odd_halves(__m256i a, __m256i b) {
    return _mm256_blend_epi16(_mm256_srli_epi32(a, 16), b, 0xaa);
  }

  static bool has_nan(const Pair& values) {
    return _mm256_movemask_ps(_mm256_cmp_ps(values[0], values[1], _CMP_UNORD_Q)) != 0;
  }

  static __m128i load(const void* data) {
    return _mm_loadu_si128(static_cast<const __m128i*>(data));
  }
  static void store(void* data, __m128i narrow) {
    _mm_storeu_si128(static_cast<__m128i*>(data), narrow);
  }
  static Halves load_u8(const std::uint8_t* data) { return _mm256_cvtepu8_epi16(load(data)); }
  static Halves load_i8(const std::uint8_t* data) { return _mm256_cvtepi8_epi16(load(data)); }
  static void store_u8(std::uint8_t* to, __m256i a) {
    store(to, _mm_packus_epi16(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1)));
  }
  static void store_both_u8(std::uint8_t* to_a, __m256i a, std::uint8_t* to_b, __m256i b) {
    const __m256i bytes = swap_middle(_mm256_packus_epi16(a, b));
    store(to_a, _mm256_castsi256_si128(bytes));
    store(to_b, _mm256_extracti128_si256(bytes, 1));
  }
  static xsimd::batch<float, Arch> load_f16(const std::uint16_t* data) {
    return _mm256_cvtph_ps(load(data));
  }
  static void store_f16(std::uint16_t* data, __m256 value) {
    store(data, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

constinit const InstructionSet kAvx2 = instruction_set<Avx2>("avx2");

}  // namespace hostadam
