#pragma once

// The Adam formula and the passes over gradients, written once for every instruction set.

#include <cstddef>
#include <xsimd/xsimd.hpp>

#include "kernel/formats.h"
#include "kernel/instruction_set.h"
#include "kernel/lanes.h"
#include "kernel/moment_codecs.h"
#include "kernel/noise.h"
#include "kernel/weight_codecs.h"

namespace hostadam {

/// The branches of the formula. A loop that is given UsualTerms has them compiled out.
struct AnyTerms {
  static constexpr bool scaled = true;
  bool amsgrad;
  bool coupled;
  /// Like torch.lerp, the average starts from the nearer end, so beta1 = 0 gives the gradient.
  bool from_gradient;
};

template <bool kScaled>
struct UsualTerms {
  /// Leaving out a multiplication by 1 changes no bit.
  static constexpr bool scaled = kScaled;
  static constexpr bool amsgrad = false;
  static constexpr bool coupled = false;
  static constexpr bool from_gradient = false;
};

/// Steps the weights and the moments of one Pair. `largest` is the AMSGrad state of its elements.
template <class Isa, class Terms>
void adam_formula(Pair<Isa>& w, Moments<Isa>& moments, const Pair<Isa>& grad, float* largest,
                  const Coefficients& c, Terms terms) {
  using V = Floats<Isa>;
#pragma GCC unroll 2
  for (std::size_t h = 0; h < 2; ++h) {
    V g = terms.scaled ? grad[h] * c.grad_multiplier : grad[h];
    if (terms.coupled) g = multiply_add<Isa>(w[h], c.coupled_decay, g);

    V& m = moments.first[h];
    m = terms.from_gradient ? multiply_add<Isa>(g - m, -c.beta1, g)
                            : multiply_add<Isa>(g - m, c.one_minus_beta1, m);
    V v = multiply_add<Isa>(g * c.one_minus_beta2, g, moments.second[h] * c.beta2);
    moments.second[h] = v;
    if (terms.amsgrad) {
      const V most = V::load_unaligned(largest + (h * V::size));
      v = xsimd::select((most > v) | xsimd::isnan(most), most, v);
      v.store_unaligned(largest + (h * V::size));
    }

    const V direction = over_root<Isa>(m, v, c.inverse_sqrt_correction2, c.eps);
    w[h] = multiply_add<Isa>(direction, -c.step_size, w[h] * c.decoupled_factor);
  }
  // A NaN in either moment has reached its weight, so one test stands for all six vectors.
  if (has_nan<Isa>(w)) [[unlikely]] {
    w = with_plain_nans<Isa>(w);
    moments = {with_plain_nans<Isa>(moments.first), with_plain_nans<Isa>(moments.second)};
  }
}

// The arguments come by value so that the compiler knows that no store changes them.
template <class Isa, class Grad, class Weight, class Codec, class Terms>
[[gnu::flatten, gnu::noinline]] void adam_loop(const Spans spans, Weight weight, const Codec codec,
                                               const Coefficients c, const Terms terms) {
  const Grad grad(spans);
  const auto prefetch = [&](std::size_t block) {
    weight.prefetch(block);
    grad.prefetch(block);
    codec.prefetch(block);
    if (terms.amsgrad) prefetch_block<Isa>(spans.max_exp_avg_sq + block);
  };
  const auto step = [&](std::size_t block, std::size_t pair) {
    const std::size_t i = block + (pair * kPairElements<Isa>);
    Moments<Isa> moments = codec.load(block, pair);
    Pair<Isa> w = weight.load(i);
    float* const largest = terms.amsgrad ? spans.max_exp_avg_sq + i : nullptr;
    adam_formula<Isa>(w, moments, grad.load(i), largest, c, terms);
    weight.store(i, w);
    return moments;
  };
  const CounterNoise<Isa, Codec::kDroppedBits> noise(spans.position, c.noise_key);
  store_moments<Isa>(codec, spans.count, noise, prefetch, step);
}

template <class Isa>
void update_blocks(const Spans& spans, const Coefficients& coefficients) {
  const AnyTerms terms{.amsgrad = spans.max_exp_avg_sq != nullptr,
                       .coupled = coefficients.coupled_decay != 0.0F,
                       .from_gradient = coefficients.one_minus_beta1 >= 0.5F};
  // These updates move the fewest bytes, so they are the first to be bound by arithmetic. None of
  // their arrays holds fp32 or fp16, which lets them take the cheaper order of lanes.
  if (spans.weight_dtype == DType::BFloat16 && spans.master == nullptr &&
      spans.grad_dtype == DType::BFloat16 && spans.state_dtype != StateDType::Float32 &&
      !terms.amsgrad) {
    using Order = EvenOdd<Isa>;
    with_reduced_codec<Order>(spans, [&](auto codec) {
      const auto run = [&](auto chosen) {
        with_bf16_codec<Order>(spans, coefficients.weight_noise_key, [&](auto weight) {
          adam_loop<Order, Gradients<Order, BFloat16Format<Order>>>(spans, weight, codec,
                                                                    coefficients, chosen);
        });
      };
      if (terms.coupled || terms.from_gradient) {
        run(terms);
      } else if (coefficients.grad_multiplier != 1.0F) {
        run(UsualTerms<true>{});
      } else {
        run(UsualTerms<false>{});
      }
    });
    return;
  }
  with_weight_codec<Isa>(spans, coefficients.weight_noise_key, [&](auto weight) {
    with_moment_codec<Isa>(spans, [&](auto codec) {
      // A loop with fma in software is slow to compile, and too long to notice a branch.
      if constexpr (requires(Floats<Isa> x) { Isa::fma(x, x, x); }) {
        adam_loop<Isa, AnyGradients<Isa>>(spans, weight, codec, coefficients, terms);
      } else {
        with_format<Isa>(spans.grad_dtype, [&]<class Format>(Format) {
          adam_loop<Isa, Gradients<Isa, Format>>(spans, weight, codec, coefficients, terms);
        });
      }
    });
  });
}

template <class Isa>
void convert_blocks(const Spans& from, const Spans& to) {
  with_moment_codec<Isa>(from, [&](auto source) {
    with_moment_codec<Isa>(to, [&]<class Codec>(Codec target) {
      const auto load = [&](std::size_t block, std::size_t pair) {
        // A checkpoint may hold anything, and int8 has no sign for the second moment.
        const auto [first, second] = source.load(block, pair);
        return Moments<Isa>{with_plain_nans<Isa>(first),
                            with_plain_nans<Isa>({xsimd::abs(second[0]), xsimd::abs(second[1])})};
      };
      store_moments<Isa>(
          target, from.count, NoNoise<Isa, Codec::kDroppedBits>{}, [](std::size_t) {}, load);
    });
  });
}

/// Sums kBlockElements lanes whatever the vector width, so the order of additions is fixed. A
/// float's square is exact in double precision, so here a fused multiply-add changes no bit.
template <class Isa>
class SquareSums {
 public:
  SquareSums() {
#pragma GCC unroll 16
    for (Doubles& sum : sums_) sum = Doubles(0.0);
  }

  template <class Format>
  void add_block(const typename Format::Stored* block) {
#pragma GCC unroll 4
    for (std::size_t k = 0; k < kBlockPairs<Isa>; ++k) {
      const Pair<Isa> values = Format::load(block + (k * kPairElements<Isa>));
#pragma GCC unroll 4
      for (std::size_t q = 0; q < 4; ++q) {
        const Doubles wide = xsimd::widen(values[q / 2])[q % 2];
        sums_[(4 * k) + q] = xsimd::fma(wide, wide, sums_[(4 * k) + q]);
      }
    }
  }

  [[nodiscard]] double total() const {
    double lanes[kBlockElements];
#pragma GCC unroll 16
    for (std::size_t k = 0; k < kSums; ++k) sums_[k].store_unaligned(lanes + (k * Doubles::size));
    double total = 0.0;
    for (const double lane : lanes) total += lane;
    return total;
  }

 private:
  using Doubles = xsimd::batch<double, typename Isa::Arch>;
  static constexpr std::size_t kSums = 4 * kBlockPairs<Isa>;

  Doubles sums_[kSums];
};

template <class Isa, class Format>
[[gnu::flatten]] double squares_loop(const typename Format::Stored* data, std::size_t count) {
  SquareSums<Isa> sums;
  for (std::size_t block = 0; block < count; block += kBlockElements) {
    prefetch_block<Isa>(data + block);
    sums.template add_block<Format>(data + block);
  }
  return sums.total();
}

/// A sum of squares reads each block of `to` again as `Summed`, whose lanes are in the usual order.
template <class Isa, class To, class From, class SumIsa, class Summed>
[[gnu::flatten]] void transfer_loop(const Transfer transfer, auto store) {
  auto* const to = static_cast<typename To::Stored*>(transfer.to);
  const auto* const from = static_cast<const typename From::Stored*>(transfer.from);
  SquareSums<SumIsa> sums;
  for (std::size_t block = 0; block < transfer.count; block += kBlockElements) {
    prefetch_block<Isa>(to + block);
    prefetch_block<Isa>(from + block);
    for (std::size_t i = block; i < block + kBlockElements; i += kPairElements<Isa>) {
      Pair<Isa> values = From::load(from + i);
      if (transfer.add) {
        const Pair<Isa> earlier = To::load(to + i);
        values = {earlier[0] + values[0], earlier[1] + values[1]};
      }
      store(to + i, values);
    }
    if (transfer.sum_of_squares != nullptr) sums.template add_block<Summed>(to + block);
  }
  if (transfer.sum_of_squares != nullptr) *transfer.sum_of_squares += sums.total();
}

template <class Isa, class From, class SumIsa>
void transfer_stochastically(const Transfer& transfer, std::uint64_t noise_key) {
  CounterNoise<Isa, 16> noise(transfer.position, noise_key);
  transfer_loop<Isa, BFloat16Format<Isa>, From, SumIsa, BFloat16Format<SumIsa>>(
      transfer, [noise](std::uint16_t* to, Pair<Isa> values) mutable {
        if (has_nan<Isa>(values)) [[unlikely]] {
          values = with_plain_nans<Isa>(values);
        }
        truncated<Isa>(values, noise.next()).store_unaligned(to);
      });
}

template <class Isa>
void transfer_blocks(const Transfer& transfer) {
  if (transfer.noise_key && transfer.to_dtype == DType::BFloat16) {
    const std::uint64_t key = *transfer.noise_key;
    if (transfer.from_dtype == DType::BFloat16) {
      transfer_stochastically<EvenOdd<Isa>, BFloat16Format<EvenOdd<Isa>>, Isa>(transfer, key);
    } else {
      with_format<Isa>(transfer.from_dtype, [&]<class From>(From) {
        transfer_stochastically<Isa, From, Isa>(transfer, key);
      });
    }
    return;
  }
  with_format<Isa>(transfer.to_dtype, [&]<class To>(To) {
    with_format<Isa>(transfer.from_dtype, [&]<class From>(From) {
      transfer_loop<Isa, To, From, Isa, To>(
          transfer, [](auto* to, const Pair<Isa>& values) { To::store(to, values); });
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
