#include <immintrin.h>

#include "kernel/vector_loops.h"

namespace hostadam {
namespace {

struct Avx512 {
  using Arch = xsimd::avx512bw;

  static __m512i lane_numbers() {
    return _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  }
  static __m256i load(const std::uint16_t* data) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data));
  }
  static void store(std::uint16_t* data, __m256i halves) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(data), halves);
  }

  static xsimd::batch<std::uint32_t, Arch> load_u8(const std::uint8_t* data) {
    return _mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(data)));
  }
  static void store_u8(std::uint8_t* data, __m512i bytes) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(data), _mm512_cvtepi32_epi8(bytes));
  }
  static xsimd::batch<std::uint32_t, Arch> load_u16(const std::uint16_t* data) {
    return _mm512_cvtepu16_epi32(load(data));
  }
  static void store_u16(std::uint16_t* data, __m512i bits) {
    store(data, _mm512_cvtepi32_epi16(bits));
  }
  static xsimd::batch<std::uint32_t, Arch> load_high(const std::uint16_t* data) {
    const __m512i source = _mm512_slli_epi32(lane_numbers(), 16);
    return _mm512_maskz_permutexvar_epi16(0xaaaaaaaa, source, _mm512_castsi256_si512(load(data)));
  }
  static void store_high(std::uint16_t* data, __m512i bits) {
    const __m256i odd =
        _mm256_setr_epi16(1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
    store(data,
          _mm512_castsi512_si256(_mm512_permutexvar_epi16(_mm512_zextsi256_si512(odd), bits)));
  }
  static xsimd::batch_bool<float, Arch> is_finite_and_nonzero(__m512 value) {
    constexpr int kNanZeroOrInfinity = 0x9f;
    return _knot_mask16(_mm512_fpclass_ps_mask(value, kNanZeroOrInfinity));
  }
  static xsimd::batch<float, Arch> load_f16(const std::uint16_t* data) {
    return _mm512_cvtph_ps(load(data));
  }
  static void store_f16(std::uint16_t* data, __m512 value) {
    store(data, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace

constinit const InstructionSet kAvx512 = instruction_set<Avx512>("avx512");

}  // namespace hostadam
