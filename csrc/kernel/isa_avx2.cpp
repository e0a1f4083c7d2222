#include <immintrin.h>

#include "kernel/vector_loops.h"

namespace hostadam {
namespace {

struct Avx2 {
  using Arch = xsimd::avx2;

  static __m128i load(const std::uint16_t* data) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(data));
  }
  static void store(std::uint16_t* data, __m128i halves) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(data), halves);
  }

  static xsimd::batch<std::uint32_t, Arch> load_u8(const std::uint8_t* data) {
    return _mm256_cvtepu8_epi32(_mm_loadu_si64(data));
  }
  static void store_u8(std::uint8_t* data, __m256i bytes) {
    const __m128i halves =
        _mm_packus_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
    _mm_storeu_si64(data, _mm_packus_epi16(halves, halves));
  }
  static xsimd::batch<std::uint32_t, Arch> load_u16(const std::uint16_t* data) {
    return _mm256_cvtepu16_epi32(load(data));
  }
  static void store_u16(std::uint16_t* data, __m256i bits) {
    // The pack saturates, so the upper halves are cleared first.
    const __m256i low = _mm256_and_si256(bits, _mm256_set1_epi32(0xffff));
    store(data, _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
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
