#include <arm_neon.h>

#include "kernel/vector_loops.h"

namespace hostadam {
namespace {

struct Neon {
  using Arch = xsimd::neon64;
  using Halves = xsimd::batch<std::uint16_t, Arch>;
  using Pair = std::array<xsimd::batch<float, Arch>, 2>;

  static Pair widen(uint16x8_t high) { return join(vdupq_n_u16(0), high); }
  static Pair join(uint16x8_t low, uint16x8_t high) {
    return {vreinterpretq_f32_u16(vzip1q_u16(low, high)),
            vreinterpretq_f32_u16(vzip2q_u16(low, high))};
  }
  static Halves low_halves(uint32x4_t a, uint32x4_t b) {
    return vuzp1q_u16(vreinterpretq_u16_u32(a), vreinterpretq_u16_u32(b));
  }
  static Halves high_halves(uint32x4_t a, uint32x4_t b) {
    return vuzp2q_u16(vreinterpretq_u16_u32(a), vreinterpretq_u16_u32(b));
  }
  static Halves even_halves(uint16x8_t a, uint16x8_t b) { return vtrn1q_u16(a, b); }
  static Halves odd_halves(uint16x8_t a, uint16x8_t b) { return vtrn2q_u16(a, b); }

  static Halves load_u8(const std::uint8_t* data) { return vmovl_u8(vld1_u8(data)); }
  static Halves load_i8(const std::uint8_t* data) {
    return vreinterpretq_u16_s16(vmovl_s8(vreinterpret_s8_u8(vld1_u8(data))));
  }
  static void store_u8(std::uint8_t* to, uint16x8_t a) { vst1_u8(to, vmovn_u16(a)); }
  static xsimd::batch<float, Arch> load_f16(const std::uint16_t* data) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(data)));
  }
  static void store_f16(std::uint16_t* data, float32x4_t value) {
    vst1_u16(data, vreinterpret_u16_f16(vcvt_f16_f32(value)));
  }

  // xsimd computes both of these from reciprocal estimates on NEON.
  static xsimd::batch<float, Arch> sqrt(float32x4_t value) { return vsqrtq_f32(value); }
  static xsimd::batch<float, Arch> divide(float32x4_t a, float32x4_t b) { return vdivq_f32(a, b); }
};

}  // namespace

constinit const InstructionSet kNeon = instruction_set<Neon>("neon");

}  // namespace hostadam
