#include <arm_neon.h>

#include "kernel/vector_loops.h"

namespace hostadam {
namespace {

struct Neon {
  using Arch = xsimd::neon64;

  static xsimd::batch<std::uint32_t, Arch> load_u8(const std::uint8_t* data) {
    std::uint32_t word = 0;
    __builtin_memcpy(&word, data, sizeof(word));
    return vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(word))));
  }
  static void store_u8(std::uint8_t* data, uint32x4_t bytes) {
    const uint16x4_t halves = vmovn_u32(bytes);
    const std::uint32_t word =
        vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0);
    __builtin_memcpy(data, &word, sizeof(word));
  }
  static xsimd::batch<std::uint32_t, Arch> load_u16(const std::uint16_t* data) {
    return vmovl_u16(vld1_u16(data));
  }
  static void store_u16(std::uint16_t* data, uint32x4_t bits) { vst1_u16(data, vmovn_u32(bits)); }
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
