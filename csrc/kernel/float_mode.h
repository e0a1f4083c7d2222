#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace hostadam {

/// Sets round-to-nearest with every trap off on this thread, and restores the caller's mode.
class ScopedFloatMode {
 public:
  explicit ScopedFloatMode(bool flush_subnormals) : saved_(read()) {
    write(kDefault | (flush_subnormals ? kFlush : 0));
  }
  ScopedFloatMode(const ScopedFloatMode&) = delete;
  ScopedFloatMode& operator=(const ScopedFloatMode&) = delete;
  ~ScopedFloatMode() { write(saved_); }

 private:
#ifdef __x86_64__
  using Register = std::uint32_t;
  static constexpr Register kDefault = 0x1f80;  // MXCSR with all exceptions masked
  static constexpr Register kFlush = 0x8040;    // FTZ and DAZ
  static Register read() { return _mm_getcsr(); }
  static void write(Register mode) { _mm_setcsr(mode); }
#else
  using Register = std::uint64_t;
  static constexpr Register kDefault = 0;
  static constexpr Register kFlush = Register{1} << 24;  // FPCR.FZ
  static Register read() {
    Register mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(Register mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  Register saved_;
};

}  // namespace hostadam
