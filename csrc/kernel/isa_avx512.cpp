#include <immintrin.h>

#include "kernel/vector_loops.h"

namespace hostadam {
namespace {

struct Avx512 {
  using Arch = xsimd::avx512bw;
  using Halves = xsimd::batch<std::uint16_t, Arch>;
  using Pair = std::array<xsimd::batch<float, Arch>, 2>;

  /// Indices into the 64 halves of two vectors, from `first` on: of both in turn, or of every
  /// other.
  template <int first, bool zips>
  static __m512i order() {
    std::uint16_t lanes[32];
    for (int k = 0; k < 32; ++k) lanes[k] = first + (zips ? (k / 2) + (k % 2 * 32) : 2 * k);
    return _mm512_loadu_si512(lanes);
  }

  static Pair widen(__m512i high) {
    return {
        _mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, order<0, true>(), high)),
        _mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, order<16, true>(), high))};
  }
  static Pair join(__m512i low, __m512i high) {
    return {_mm512_castsi512_ps(_mm512_permutex2var_epi16(low, order<0, true>(), high)),
            _mm512_castsi512_ps(_mm512_permutex2var_epi16(low, order<16, true>(), high))};
  }
  static Halves low_halves(__m512i a, __m512i b) {
    return _mm512_permutex2var_epi16(a, order<0, false>(), b);
  }
  static Halves high_halves(__m512i a, __m512i b) {
    return _mm512_permutex2var_epi16(a, order<1, false>(), b);
  }

  static __m256i load(const void* data) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(data));
  }
  static void store(void* data, __m256i narrow) {
    _mm256_storeu_si256(static_cast<__m256i*>(data), narrow);
  }
  static Halves load_u8(const std::uint8_t* data) { return _mm512_cvtepu8_epi16(load(data)); }
  static void store_u8(std::uint8_t* data, __m512i bytes) {
    store(data, _mm512_cvtepi16_epi8(bytes));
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
