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
  /// A masked byte shuffle shifts and blends in one instruction.
  static __m512i swapped_halves() {
    return _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
  }
  static Halves even_halves(__m512i a, __m512i b) {
    return _mm512_mask_shuffle_epi8(a, 0xcccccccccccccccc, b, swapped_halves());
  }
  static Halves odd_halves(__m512i a, __m512i b) {
    return _mm512_mask_shuffle_epi8(b, 0x3333333333333333, a, swapped_halves());
  }

  static std::array<xsimd::batch<std::uint32_t, Arch>, 2> zip(__m512i a, __m512i b) {
    const __m512i first = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    return {_mm512_permutex2var_epi32(a, first, b),
            _mm512_permutex2var_epi32(a, _mm512_add_epi32(first, _mm512_set1_epi32(8)), b)};
  }
  static bool has_nan(const Pair& values) {
    return _mm512_cmp_ps_mask(values[0], values[1], _CMP_UNORD_Q) != 0;
  }

  static __m256i load(const void* data) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(data));
  }
  static void store(void* data, __m256i narrow) {
    _mm256_storeu_si256(static_cast<__m256i*>(data), narrow);
  }
  static Halves load_u8(const std::uint8_t* data) { return _mm512_cvtepu8_epi16(load(data)); }
  static Halves load_i8(const std::uint8_t* data) { return _mm512_cvtepi8_epi16(load(data)); }
  static void store_u8(std::uint8_t* to, __m512i a) { store(to, _mm512_cvtepi16_epi8(a)); }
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
