#include <immintrin.h>

#include "kernel/vector_loops.h"

namespace hostadam {
namespace {

struct Avx512 {
  using Arch = xsimd::avx512bw;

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
