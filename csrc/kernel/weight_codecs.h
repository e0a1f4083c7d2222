#pragma once

// How a model's weight and the host's extra state together hold an fp32 value. The model's weight
// is the truth: whatever was written to it since the last step survives a load.
//
// kAhead is how many elements ahead the loop prefetches all its arrays, tuned on Zen 5.

#include <cstddef>
#include <cstdint>
#include <xsimd/xsimd.hpp>

#include "kernel/formats.h"
#include "kernel/instruction_set.h"

namespace hostadam {

template <class Isa>
auto is_finite_and_nonzero(Floats<Isa> value) {
  if constexpr (requires { Isa::is_finite_and_nonzero(value); }) {
    return Isa::is_finite_and_nonzero(value);
  } else {
    const Floats<Isa> size = xsimd::abs(value);
    return (size > Floats<Isa>(0.0F)) & (size < Floats<Isa>(__builtin_inff()));
  }
}

template <class Isa, class Stored>
struct WeightArrays {
  explicit WeightArrays(const Spans& spans)
      : source(static_cast<const Stored*>(spans.weight)),
        target(
            static_cast<Stored*>(spans.new_weight != nullptr ? spans.new_weight : spans.weight)) {}

  template <std::size_t distance>
  void prefetch_weight(std::size_t i) const {
    prefetch_block<Isa, distance>(source + i);
    if (target != source) prefetch_block<Isa, distance>(target + i);
  }

  const Stored* source;
  Stored* target;
};

template <class Isa>
struct PlainWeight : WeightArrays<Isa, float> {
  static constexpr std::size_t kAhead = 384;

  using WeightArrays<Isa, float>::WeightArrays;

  void prefetch(std::size_t i) const { this->template prefetch_weight<kAhead>(i); }
  [[nodiscard]] Floats<Isa> load(std::size_t i) const {
    return Float32Format<Isa>::load(this->source + i);
  }
  void store(std::size_t i, Floats<Isa> value) const {
    Float32Format<Isa>::store(this->target + i, value);
  }
};

template <class Isa, class Format>
struct CopiedWeight : PlainWeight<Isa> {
  explicit CopiedWeight(const Spans& spans)
      : PlainWeight<Isa>(spans), copy(static_cast<typename Format::Stored*>(spans.copy)) {}

  void prefetch(std::size_t i) const {
    PlainWeight<Isa>::prefetch(i);
    prefetch_block<Isa, PlainWeight<Isa>::kAhead>(copy + i);
  }
  void store(std::size_t i, Floats<Isa> value) const {
    PlainWeight<Isa>::store(i, value);
    Format::store(copy + i, value);
  }

  typename Format::Stored* copy;
};

/// The fp32 bit pattern is (weight << 16) + remainder, the remainder signed. Ties round away from
/// zero, because ties to even would need a 65,537th remainder.
template <class Isa>
struct SplitWeight : WeightArrays<Isa, std::uint16_t> {
  static constexpr std::size_t kAhead = 512;

  explicit SplitWeight(const Spans& spans)
      : WeightArrays<Isa, std::uint16_t>(spans),
        remainder(reinterpret_cast<std::uint16_t*>(spans.remainder)) {}

  void prefetch(std::size_t i) const {
    this->template prefetch_weight<kAhead>(i);
    prefetch_block<Isa, kAhead>(remainder + i);
  }

  [[nodiscard]] Floats<Isa> load(std::size_t i) const {
    const Floats<Isa> coarse = BFloat16Format<Isa>::load(this->source + i);
    const auto fine = xsimd::bitwise_cast<std::int32_t>(load_high<Isa>(remainder + i)) >> 16;
    const auto joined =
        xsimd::bitwise_cast<float>(xsimd::bitwise_cast<std::int32_t>(coarse) + fine);
    // Beside an old remainder, a zero would wrap to NaN and an infinity turn finite.
    return xsimd::select(is_finite_and_nonzero<Isa>(coarse), joined, coarse);
  }

  void store(std::size_t i, Floats<Isa> value) const {
    const Bits<Isa> bits = BFloat16Format<Isa>::roundable_bits(value);
    store_high<Isa>(this->target + i, bits + Bits<Isa>(0x8000));
    Isa::store_u16(remainder + i, bits);
  }

  std::uint16_t* remainder;
};

/// A full fp32 master, which counts only where it still rounds to the weight.
template <class Isa, class Format>
struct MasteredWeight : WeightArrays<Isa, std::uint16_t> {
  static constexpr std::size_t kAhead = 512;

  explicit MasteredWeight(const Spans& spans)
      : WeightArrays<Isa, std::uint16_t>(spans), master(spans.master) {}

  void prefetch(std::size_t i) const {
    this->template prefetch_weight<kAhead>(i);
    prefetch_block<Isa, kAhead>(master + i);
  }

  [[nodiscard]] Floats<Isa> load(std::size_t i) const {
    const Floats<Isa> coarse = Format::load(this->source + i);
    const Floats<Isa> fine = Float32Format<Isa>::load(master + i);
    std::uint16_t rounded[Floats<Isa>::size];
    Format::store(rounded, fine);
    const auto current = Isa::load_u16(rounded) == Isa::load_u16(this->source + i);
    return xsimd::select(xsimd::batch_bool_cast<float>(current), fine, coarse);
  }

  void store(std::size_t i, Floats<Isa> value) const {
    Format::store(this->target + i, value);
    Float32Format<Isa>::store(master + i, value);
  }

  float* master;
};

/// Calls `body` with the codec that `spans` calls for.
template <class Isa, class Body>
void with_weight_codec(const Spans& spans, const Body& body) {
  if (spans.copy != nullptr) {
    with_format<Isa>(spans.copy_dtype,
                     [&]<class Format>(Format) { body(CopiedWeight<Isa, Format>(spans)); });
  } else if (spans.weight_dtype == DType::Float32) {
    body(PlainWeight<Isa>(spans));
  } else if (spans.weight_dtype == DType::Float16) {
    body(MasteredWeight<Isa, Float16Format<Isa>>(spans));
  } else if (spans.master != nullptr) {
    body(MasteredWeight<Isa, BFloat16Format<Isa>>(spans));
  } else {
    body(SplitWeight<Isa>(spans));
  }
}

}  // namespace hostadam
