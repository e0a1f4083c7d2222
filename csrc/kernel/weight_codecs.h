#pragma once

// How a model's weight and the host's extra state together hold an fp32 value. The model's weight
// is the truth: whatever was written to it since the last step survives a load. The values that
// a codec is given to store have only plain NaNs. They come in order, since a store may draw noise.

#include <cstddef>
#include <cstdint>
#include <xsimd/xsimd.hpp>

#include "kernel/formats.h"
#include "kernel/instruction_set.h"
#include "kernel/noise.h"

namespace hostadam {

template <class Isa, class Stored>
struct WeightArrays {
  explicit WeightArrays(const Spans& spans) : weights(static_cast<Stored*>(spans.weight)) {}

  void prefetch(std::size_t i) const { prefetch_block<Isa>(weights + i); }

  Stored* weights;
};

template <class Isa>
struct PlainWeight : WeightArrays<Isa, float> {
  using WeightArrays<Isa, float>::WeightArrays;

  [[nodiscard]] Pair<Isa> load(std::size_t i) const {
    return Float32Format<Isa>::load(this->weights + i);
  }
  void store(std::size_t i, const Pair<Isa>& value) const {
    Float32Format<Isa>::store(this->weights + i, value);
  }
};

template <class Isa, class Format>
struct CopiedWeight : PlainWeight<Isa> {
  explicit CopiedWeight(const Spans& spans)
      : PlainWeight<Isa>(spans), copy(static_cast<typename Format::Stored*>(spans.copy)) {}

  void prefetch(std::size_t i) const {
    PlainWeight<Isa>::prefetch(i);
    prefetch_block<Isa>(copy + i);
  }
  void store(std::size_t i, const Pair<Isa>& value) const {
    PlainWeight<Isa>::store(i, value);
    Format::store(copy + i, value);
  }

  typename Format::Stored* copy;
};

/// The 16 bits below a bf16 weight, all of them kept.
template <class Isa>
struct WideRemainder {
  WideRemainder(const Spans& spans, std::uint64_t /*noise_key*/) : data(spans.remainder) {}

  [[nodiscard]] Halves<Isa> load(std::size_t i) const {
    return halves_of<Isa>(SignedHalves<Isa>::load_unaligned(data + i));
  }
  BitPair<Isa> rounded(const Pair<Isa>& value) {
    return {bits_of<Isa>(value[0]), bits_of<Isa>(value[1])};
  }
  void store(std::size_t i, Halves<Isa> fine) const {
    xsimd::bitwise_cast<std::int16_t>(fine).store_unaligned(data + i);
  }

  std::int16_t* data;
};

/// The upper 8 of those bits, rounded stochastically.
template <class Isa>
struct ByteRemainder {
  ByteRemainder(const Spans& spans, std::uint64_t noise_key)
      : data(reinterpret_cast<std::uint8_t*>(spans.remainder_int8)),
        noise(spans.position, noise_key) {}

  [[nodiscard]] Halves<Isa> load(std::size_t i) const { return Isa::load_u8(data + i) << 8; }
  BitPair<Isa> rounded(const Pair<Isa>& value) {
    const BitPair<Isa> random = noise.next();
    return {bits_of<Isa>(value[0]) + random[0], bits_of<Isa>(value[1]) + random[1]};
  }
  void store(std::size_t i, Halves<Isa> fine) const { Isa::store_u8(data + i, fine >> 8); }

  std::uint8_t* data;
  CounterNoise<Isa, 8> noise;
};

/// The fp32 bit pattern is (weight << 16) + remainder, the remainder signed. Ties round away from
/// zero, because ties to even would need one more value of the remainder.
template <class Isa, class Remainder>
struct SplitWeight : WeightArrays<Isa, std::uint16_t> {
  SplitWeight(const Spans& spans, std::uint64_t noise_key)
      : WeightArrays<Isa, std::uint16_t>(spans), remainder(spans, noise_key) {}

  void prefetch(std::size_t i) const {
    WeightArrays<Isa, std::uint16_t>::prefetch(i);
    prefetch_block<Isa>(remainder.data + i);
  }

  [[nodiscard]] Pair<Isa> load(std::size_t i) const {
    using Signed = SignedHalves<Isa>;
    const auto coarse = Halves<Isa>::load_unaligned(this->weights + i);
    // Beside an old remainder, a zero would wrap to NaN and an infinity turn finite. The sum, which
    // is unsigned so that it may wrap, puts just the magnitudes from 1 to 0x7f7f above 0x80.
    const auto rank = (coarse & constant<Halves<Isa>>(0x7fff)) + constant<Halves<Isa>>(0x80);
    const auto fine = only_where<Isa>(
        xsimd::bitwise_cast<std::int16_t>(rank) > constant<Signed>(0x80), remainder.load(i));
    return Isa::join(fine, coarse + halves_of<Isa>(xsimd::bitwise_cast<std::int16_t>(fine) >> 15));
  }

  void store(std::size_t i, const Pair<Isa>& value) {
    const auto [first, second] = remainder.rounded(value);
    const Halves<Isa> fine = Isa::low_halves(first, second);
    (Isa::high_halves(first, second) + (fine >> 15)).store_unaligned(this->weights + i);
    remainder.store(i, fine);
  }

  Remainder remainder;
};

/// A bf16 weight with nothing beside it. It is rounded stochastically, since most updates are less
/// than half of its last place.
template <class Isa>
struct RoundedWeight : WeightArrays<Isa, std::uint16_t> {
  RoundedWeight(const Spans& spans, std::uint64_t noise_key)
      : WeightArrays<Isa, std::uint16_t>(spans), noise(spans.position, noise_key) {}

  [[nodiscard]] Pair<Isa> load(std::size_t i) const {
    return BFloat16Format<Isa>::load(this->weights + i);
  }
  void store(std::size_t i, const Pair<Isa>& value) {
    truncated<Isa>(value, noise.next()).store_unaligned(this->weights + i);
  }

  CounterNoise<Isa, 16> noise;
};

/// A full fp32 master, which counts only where it still rounds to the weight.
template <class Isa, class Format>
struct MasteredWeight : WeightArrays<Isa, std::uint16_t> {
  explicit MasteredWeight(const Spans& spans)
      : WeightArrays<Isa, std::uint16_t>(spans), master(spans.master) {}

  void prefetch(std::size_t i) const {
    WeightArrays<Isa, std::uint16_t>::prefetch(i);
    prefetch_block<Isa>(master + i);
  }

  [[nodiscard]] Pair<Isa> load(std::size_t i) const {
    const Pair<Isa> coarse = Format::load(this->weights + i);
    const Pair<Isa> fine = Float32Format<Isa>::load(master + i);
    std::uint16_t narrow[kPairElements<Isa>];
    Format::store(narrow, fine);
    const Pair<Isa> rounded = Format::load(narrow);
    const auto choose = [&](std::size_t h) {
      const auto current = bits_of<Isa>(rounded[h]) == bits_of<Isa>(coarse[h]);
      return xsimd::select(xsimd::batch_bool_cast<float>(current), fine[h], coarse[h]);
    };
    return {choose(0), choose(1)};
  }

  void store(std::size_t i, const Pair<Isa>& value) const {
    Format::store(this->weights + i, value);
    Float32Format<Isa>::store(master + i, value);
  }

  float* master;
};

/// Calls `body` with the codec of a bf16 weight that has no master.
template <class Isa, class Body>
void with_bf16_codec(const Spans& spans, std::uint64_t noise_key, const Body& body) {
  if (spans.weight_bits == WeightBits::Bits16) {
    body(RoundedWeight<Isa>(spans, noise_key));
  } else if (spans.weight_bits == WeightBits::Bits24) {
    body(SplitWeight<Isa, ByteRemainder<Isa>>(spans, noise_key));
  } else {
    body(SplitWeight<Isa, WideRemainder<Isa>>(spans, noise_key));
  }
}

/// Calls `body` with the codec that `spans` calls for.
template <class Isa, class Body>
void with_weight_codec(const Spans& spans, std::uint64_t noise_key, const Body& body) {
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
    with_bf16_codec<Isa>(spans, noise_key, body);
  }
}

}  // namespace hostadam
