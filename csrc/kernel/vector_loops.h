#pragma once

// The Adam formula and the passes over gradients, written once for every instruction set.
//
// The formula uses no fused multiply-add, which the x86 baseline lacks. Memory bounds the speed
// anyway, and replicas on unlike CPUs stay bit-identical.

#include <cstddef>
#include <xsimd/xsimd.hpp>

#include "kernel/formats.h"
#include "kernel/instruction_set.h"
#include "kernel/moment_codecs.h"
#include "kernel/weight_codecs.h"

namespace hostadam {

/// numerator / (sqrt(square) * scale + eps), each operation correctly rounded.
template <class Isa>
Floats<Isa> over_root(Floats<Isa> numerator, Floats<Isa> square, float scale, float eps) {
  if constexpr (requires { Isa::sqrt(square); }) {
    return Isa::divide(numerator, (Isa::sqrt(square) * scale) + eps);
  } else {
    return numerator / ((xsimd::sqrt(square) * scale) + eps);
  }
}

// The arguments come by value so that the compiler knows that no store changes them.
template <class Isa, class GradFormat, class Weight, class Moments>
[[gnu::flatten, gnu::noinline]] void adam_loop(const Spans spans, const Weight weight,
                                               const Moments moments, const Coefficients c) {
  using V = Floats<Isa>;
  const auto* grad = static_cast<const typename GradFormat::Stored*>(spans.grad);
  const bool amsgrad = spans.max_exp_avg_sq != nullptr;
  const bool coupled = c.coupled_decay != 0.0F;
  // Like torch.lerp, interpolate from the nearer end, so that beta1 = 0 gives the gradient exactly.
  const bool from_average = c.one_minus_beta1 < 0.5F;
  CounterNoise<Isa> noise(spans.position, c.noise_key);

  for (std::size_t block = 0; block < spans.count; block += kBlockElements) {
    weight.prefetch(block);
    prefetch_block<Isa>(grad + block);
    moments.prefetch(block);
    if (amsgrad) prefetch_block<Isa>(spans.max_exp_avg_sq + block);

    MomentBlock<Isa> averages;
    moments.load(block, averages);
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kBlockPairs<Isa>; ++k) {
      const std::size_t i = block + (k * kPairElements<Isa>);
      Pair<Isa> w = weight.load(i);
      const Pair<Isa> raw = GradFormat::load(grad + i);
#pragma GCC unroll 2
      for (std::size_t h = 0; h < 2; ++h) {
        V g = raw[h] * c.grad_multiplier;
        if (coupled) g += w[h] * c.coupled_decay;

        V& m = averages.first[k][h];
        m = from_average ? m + ((g - m) * c.one_minus_beta1) : g - ((g - m) * c.beta1);
        V v = (averages.second[k][h] * c.beta2) + (g * c.one_minus_beta2 * g);
        averages.second[k][h] = v;
        if (amsgrad) {
          float* const largest = spans.max_exp_avg_sq + i + (h * V::size);
          const V most = V::load_unaligned(largest);
          v = xsimd::select((most > v) | xsimd::isnan(most), most, v);
          v.store_unaligned(largest);
        }

        const V change = over_root<Isa>(m * c.step_size, v, c.inverse_sqrt_correction2, c.eps);
        w[h] = (w[h] * c.decoupled_factor) - change;
      }
      weight.store(i, w);
    }
    moments.store(block, averages, noise);
  }
}

template <class Isa>
void update_blocks(const Spans& spans, const Coefficients& coefficients) {
  with_weight_codec<Isa>(spans, [&](auto weight) {
    with_moment_codec<Isa>(spans, [&](auto moments) {
      with_format<Isa>(spans.grad_dtype, [&]<class GradFormat>(GradFormat) {
        adam_loop<Isa, GradFormat>(spans, weight, moments, coefficients);
      });
    });
  });
}

template <class Isa>
void convert_blocks(const Spans& from, const Spans& to) {
  with_moment_codec<Isa>(from, [&](auto source) {
    with_moment_codec<Isa>(to, [&](auto target) {
      NoNoise<Isa> noise;
      for (std::size_t block = 0; block < from.count; block += kBlockElements) {
        MomentBlock<Isa> averages;
        source.load(block, averages);
        target.store(block, averages, noise);
      }
    });
  });
}

/// Sums kBlockElements lanes whatever the vector width, so the order of additions is fixed. A
/// float's square is exact in double precision, so here a fused multiply-add changes no bit.
template <class Isa, class Format>
[[gnu::flatten]] double squares_loop(const typename Format::Stored* data, std::size_t count) {
  using Doubles = xsimd::batch<double, typename Isa::Arch>;
  constexpr std::size_t kSums = 4 * kBlockPairs<Isa>;

  Doubles sums[kSums];
#pragma GCC unroll 16
  for (Doubles& sum : sums) sum = Doubles(0.0);
  for (std::size_t block = 0; block < count; block += kBlockElements) {
    prefetch_block<Isa>(data + block);
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kBlockPairs<Isa>; ++k) {
      const Pair<Isa> values = Format::load(data + block + (k * kPairElements<Isa>));
#pragma GCC unroll 4
      for (std::size_t q = 0; q < 4; ++q) {
        const Doubles wide = xsimd::widen(values[q / 2])[q % 2];
        sums[(4 * k) + q] = xsimd::fma(wide, wide, sums[(4 * k) + q]);
      }
    }
  }
  double lanes[kBlockElements];
#pragma GCC unroll 16
  for (std::size_t k = 0; k < kSums; ++k) sums[k].store_unaligned(lanes + (k * Doubles::size));
  double total = 0.0;
  for (const double lane : lanes) total += lane;
  return total;
}

template <class Isa, class To, class From>
[[gnu::flatten]] void transfer_loop(typename To::Stored* to, const typename From::Stored* from,
                                    std::size_t count, bool add) {
  for (std::size_t block = 0; block < count; block += kBlockElements) {
    prefetch_block<Isa>(to + block);
    prefetch_block<Isa>(from + block);
    for (std::size_t i = block; i < block + kBlockElements; i += kPairElements<Isa>) {
      Pair<Isa> values = From::load(from + i);
      if (add) {
        const Pair<Isa> earlier = To::load(to + i);
        values = {earlier[0] + values[0], earlier[1] + values[1]};
      }
      To::store(to + i, values);
    }
  }
}

template <class Isa>
void transfer_blocks(const Transfer& transfer) {
  with_format<Isa>(transfer.to_dtype, [&]<class To>(To) {
    with_format<Isa>(transfer.from_dtype, [&]<class From>(From) {
      transfer_loop<Isa, To, From>(static_cast<typename To::Stored*>(transfer.to),
                                   static_cast<const typename From::Stored*>(transfer.from),
                                   transfer.count, transfer.add);
    });
  });
}

template <class Isa>
double sum_block_squares(const void* data, DType dtype, std::size_t count) {
  return with_format<Isa>(dtype, [&]<class Format>(Format) {
    return squares_loop<Isa, Format>(static_cast<const typename Format::Stored*>(data), count);
  });
}

template <class Isa>
consteval InstructionSet instruction_set(const char* name) noexcept {
  return {name, &update_blocks<Isa>, &convert_blocks<Isa>, &sum_block_squares<Isa>,
          &transfer_blocks<Isa>};
}

}  // namespace hostadam
