#pragma once

// How each storage format is widened to fp32 lanes and narrowed again.

#include <cstddef>
#include <cstdint>
#include <xsimd/xsimd.hpp>

#include "kernel/instruction_set.h"
#include "kernel/lanes.h"

namespace hostadam {

inline constexpr std::size_t kCacheLineBytes = 64;
/// Tuned on Zen 5, for every array alike.
inline constexpr std::size_t kPrefetchBytes = 2560;

/// Requests the cache lines of a block that lies some way after `data`.
template <class Isa, class T>
void prefetch_block(const T* data) {
  // An integer, since the address may lie past the array; a prefetch never faults.
  const auto ahead = reinterpret_cast<std::uintptr_t>(data) + kPrefetchBytes;
  for (std::size_t byte = 0; byte < kBlockElements * sizeof(T); byte += kCacheLineBytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + byte));
  }
  // GCC deletes a call of a function whose only effect is a prefetch.
  asm volatile("");
}

template <class Isa>
struct Float32Format {
  static_assert(!kIsEvenOdd<Isa>);
  using Stored = float;

  static Pair<Isa> load(const float* data) {
    return {Floats<Isa>::load_unaligned(data),
            Floats<Isa>::load_unaligned(data + Floats<Isa>::size)};
  }
  static void store(float* data, const Pair<Isa>& values) {
    values[0].store_unaligned(data);
    values[1].store_unaligned(data + Floats<Isa>::size);
  }
};

template <class Isa>
struct BFloat16Format {
  using Stored = std::uint16_t;

  static Pair<Isa> load(const Stored* data) {
    return Isa::widen(Halves<Isa>::load_unaligned(data));
  }

  /// Ties go to even, as in torch's cast.
  static void store(Stored* data, const Pair<Isa>& values) {
    const auto rounded = [](Floats<Isa> value) {
      const Bits<Isa> bits = bits_of<Isa>(value);
      return bits + Bits<Isa>(0x7fff) + ((bits >> 16) & Bits<Isa>(1));
    };
    const Pair<Isa> plain = with_plain_nans<Isa>(values);
    Isa::high_halves(rounded(plain[0]), rounded(plain[1])).store_unaligned(data);
  }
};

template <class Isa>
struct Float16Format {
  static_assert(!kIsEvenOdd<Isa>);
  using Stored = std::uint16_t;

  static Pair<Isa> load(const Stored* data) {
    return {Isa::load_f16(data), Isa::load_f16(data + Floats<Isa>::size)};
  }
  static void store(Stored* data, const Pair<Isa>& values) {
    Isa::store_f16(data, values[0]);
    Isa::store_f16(data + Floats<Isa>::size, values[1]);
  }
};

template <class Isa, class Format>
struct Gradients {
  explicit Gradients(const Spans& spans)
      : data(static_cast<const typename Format::Stored*>(spans.grad)) {}

  void prefetch(std::size_t block) const { prefetch_block<Isa>(data + block); }
  [[nodiscard]] Pair<Isa> load(std::size_t i) const { return Format::load(data + i); }

  const typename Format::Stored* data;
};

/// Calls `body` with the format that stores `dtype`.
template <class Isa, class Body>
auto with_format(DType dtype, const Body& body) {
  if (dtype == DType::BFloat16) return body(BFloat16Format<Isa>{});
  if (dtype == DType::Float16) return body(Float16Format<Isa>{});
  return body(Float32Format<Isa>{});
}

/// Gradients in any format. This saves compiling a loop three times, and costs it a branch.
template <class Isa>
struct AnyGradients {
  explicit AnyGradients(const Spans& spans) : data(spans.grad), dtype(spans.grad_dtype) {}

  void prefetch(std::size_t block) const {
    with_format<Isa>(dtype, [&]<class Format>(Format) { prefetch_block<Isa>(at<Format>(block)); });
  }
  [[nodiscard]] Pair<Isa> load(std::size_t i) const {
    return with_format<Isa>(dtype,
                            [&]<class Format>(Format) { return Format::load(at<Format>(i)); });
  }
  template <class Format>
  [[nodiscard]] const typename Format::Stored* at(std::size_t i) const {
    return static_cast<const typename Format::Stored*>(data) + i;
  }

  const void* data;
  DType dtype;
};

}  // namespace hostadam
