// The last bits: fused multiply-add, NaNs, and the stochastic rounding of moments and weights.

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "hostadam/kernel.h"
#include "reference.h"

namespace hostadam::testing {
namespace {

constexpr StateDType kReduced[] = {StateDType::BFloat16, StateDType::Int8};

std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
float from_bits(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// A Sample whose moments are stored in a reduced format, and read as docs/checkpoints.md says.
struct ReducedSample {
  ReducedSample(const Sample& start, StateDType dtype)
      : sample(start),
        state(dtype),
        first(start.count),
        second(start.count),
        scales(2 * ((start.count / kScaleElements) + 1)) {
    Kernel().convert_moments(sample.spans(), spans());
  }

  Spans spans() {
    Spans result = sample.spans();
    result.exp_avg = first.data();
    result.exp_avg_sq = second.data();
    result.state_dtype = state;
    if (state == StateDType::Int8) result.moment_scales = scales.data();
    return result;
  }

  [[nodiscard]] float moment(int which, std::size_t i) const {
    const std::vector<std::uint16_t>& stored = which == 0 ? first : second;
    if (state == StateDType::BFloat16) return from_bits(std::uint32_t{stored[i]} << 16);
    const std::uint32_t code = reinterpret_cast<const std::uint8_t*>(stored.data())[i];
    const std::uint32_t scale = scales[(2 * (i / kScaleElements)) + which];
    if (which == 1) return from_bits((code + scale) << 20);
    return code % 128 == 0 ? 0.0F : from_bits((code / 128 << 31) | (((code % 128) + scale) << 20));
  }

  /// The same values with fp32 moments.
  [[nodiscard]] Sample widened() const {
    Sample result = sample;
    for (std::size_t i = 0; i < sample.count; ++i) {
      result.exp_avg[i] = moment(0, i);
      result.exp_avg_sq[i] = moment(1, i);
    }
    return result;
  }

  [[nodiscard]] bool has_bits_of(const ReducedSample& other) const {
    return sample.has_bits_of(other.sample) && first == other.first && second == other.second &&
           scales == other.scales;
  }

  [[nodiscard]] int dropped_bits() const { return state == StateDType::Int8 ? 20 : 16; }

  Sample sample;
  StateDType state;
  std::vector<std::uint16_t> first;
  std::vector<std::uint16_t> second;
  std::vector<std::int16_t> scales;
};

/// A sample with bf16 weights of 24 or 16 bits, whose own remainder holds the same values in 32.
struct ShortWeights {
  ShortWeights(ReducedSample start, WeightBits kept) : wide(std::move(start)), bits(kept) {
    for (std::int16_t& remainder : wide.sample.remainder) {
      bytes.push_back(static_cast<std::int8_t>(bits == WeightBits::Bits24 ? remainder >> 8 : 0));
      remainder = static_cast<std::int16_t>(bytes.back() * 256);
    }
  }

  Spans spans() {
    Spans result = wide.spans();
    result.weight_bits = bits;
    result.remainder = nullptr;
    if (bits == WeightBits::Bits24) result.remainder_int8 = bytes.data();
    return result;
  }

  /// How far weight `i` lies beyond the exact one, in units of its last place.
  [[nodiscard]] double error(const Sample& exact, std::size_t i) const {
    const std::uint32_t stored = (wide.sample.weight_bits(i) << 16) + (bytes[i] * 256);
    const double excess = 1.0 * stored - bits_of(static_cast<float>(exact.precise_weight(i)));
    return std::ldexp(excess, static_cast<int>(bits) - 32);
  }

  ReducedSample wide;
  WeightBits bits;
  std::vector<std::int8_t> bytes;
};

/// Fails unless each stored moment is one of the two neighbours of the exact one, or lies at the
/// bottom of its int8 block's range, which ends at the block's largest.
void expect_rounded(const ReducedSample& stored, const Sample& exact) {
  const int dropped = stored.dropped_bits();
  for (const int which : {0, 1}) {
    const auto level = [&](float value) { return (bits_of(value) & 0x7fffffff) >> dropped; };
    for (std::size_t i = 0; i < exact.count; ++i) {
      const float wanted = which == 0 ? exact.exp_avg[i] : exact.exp_avg_sq[i];
      const float found = stored.moment(which, i);
      std::uint32_t least = level(wanted);
      std::uint32_t most = least + (bits_of(wanted) % (1U << dropped) == 0 ? 0 : 1);
      if (stored.state == StateDType::Int8) {
        const std::size_t block = i / kScaleElements * kScaleElements;
        std::uint32_t top = 0;
        for (std::size_t k = block; k < std::min(block + kScaleElements, exact.count); ++k) {
          top = std::max(top, level(stored.moment(which, k)));
        }
        const std::uint32_t bottom = top - std::min(top, which == 0 ? 127U : 255U);
        ASSERT_EQ(stored.scales[(2 * (i / kScaleElements)) + which], bottom) << i;
        if (which == 0 && found == 0 && least <= bottom) continue;
        least = std::max(least, bottom);
        most = std::max(most, bottom);
      }
      ASSERT_TRUE(level(found) == least || level(found) == most) << which << " at " << i;
      ASSERT_EQ(std::signbit(found), std::signbit(wanted)) << which << " at " << i;
    }
  }
}

class RoundingTest : public ::testing::TestWithParam<std::string_view> {
 protected:
  Kernel kernel_{GetParam()};
};

TEST_P(RoundingTest, AReducedStepIsTheFloat32StepWithItsMomentsRounded) {
  const Kernel narrowest(Kernel::available().back());
  std::uint32_t seed = 0;
  for (const StateDType state : kReduced) {
    for (const Format& format : every_format()) {
      for (const Options& options : {Options{}, Options{.seed = 1}, Options{.beta1 = 0.3},
                                     Options{.decoupled_weight_decay = false, .seed = 5}}) {
        std::mt19937 random(++seed);
        // The lengths reach past two of the widest tiles, and the sizes past the range of int8.
        Sample start(format, 1 + (random() % 1200), seed);
        for (std::size_t i = 0; i < start.count; ++i) {
          const int octaves = -static_cast<int>(random() % 20);
          start.exp_avg[i] = std::ldexp(start.exp_avg[i], octaves);
          start.exp_avg_sq[i] = std::ldexp(start.exp_avg_sq[i], 2 * octaves);
          start.set_grad_bits(i, encode(format.grad, i % 2 == 0 ? 0 : start.exp_avg[i - 1]));
        }
        SCOPED_TRACE(::testing::Message() << format << ", count " << start.count);
        const double multiplier = options.seed == 0 ? 0.7 : 1.0;
        const Coefficients coefficients = Coefficients::at_step(options, 3, multiplier);
        ReducedSample reduced(start, state);
        ReducedSample other = reduced;
        const Sample before = reduced.widened();
        Sample exact = before;
        kernel_.update(exact.spans(), coefficients);
        kernel_.update(reduced.spans(), coefficients);
        narrowest.update(other.spans(), coefficients);

        ASSERT_NO_FATAL_FAILURE(expect_one_step(before, exact, options, 3, multiplier));
        ASSERT_NO_FATAL_FAILURE(expect_rounded(reduced, exact));
        ASSERT_EQ(reduced.sample.weight, exact.weight);
        ASSERT_EQ(reduced.sample.remainder, exact.remainder);
        ASSERT_EQ(reduced.sample.master, exact.master);
        ASSERT_EQ(reduced.sample.max_exp_avg_sq, exact.max_exp_avg_sq);
        ASSERT_TRUE(reduced.has_bits_of(other));
      }
    }
  }
}

TEST_P(RoundingTest, NeitherACutNorTheGradientsDtypeChangesABit) {
  const Sample narrow({.weight = DType::BFloat16, .grad = DType::BFloat16}, 700, 2);
  Sample wide = narrow;
  wide.format.grad = DType::Float32;
  wide.grad.resize(2 * wide.grad.size());
  for (std::size_t i = 0; i < wide.count; ++i) {
    wide.set_grad_bits(i, bits_of(static_cast<float>(narrow.grad_value(i))));
  }
  const Coefficients coefficients = Coefficients::at_step({}, 2);
  for (const StateDType state : kReduced) {
    ReducedSample whole(narrow, state);
    kernel_.update(whole.spans(), coefficients);
    const std::size_t unit = state == StateDType::Int8 ? kScaleElements : 1;
    for (std::size_t length = unit; length <= 160; length += unit) {
      ReducedSample cut(length / unit % 3 == 0 ? wide : narrow, state);
      for (std::size_t i = 0; i < narrow.count; i += length) {
        kernel_.update(cut.spans().slice(i, std::min(length, narrow.count - i)), coefficients);
      }
      cut.sample.grad = narrow.grad;
      ASSERT_TRUE(cut.has_bits_of(whole)) << length;
    }
  }
}

TEST_P(RoundingTest, EachElementRoundsWithoutBiasAndApartFromOthersAndFromTheLastStep) {
  constexpr std::size_t kCount = 64;
  constexpr int kSteps = 3000;
  // No result below has a variance above 1/4, so this is at least five standard deviations.
  const double limit = 2.5 / std::sqrt(kSteps);
  const Options options{.beta1 = 0.7, .beta2 = 0.6};
  for (const StateDType state : kReduced) {
    const ReducedSample start({{.weight = DType::BFloat16, .grad = DType::BFloat16}, kCount, 3},
                              state);
    Sample exact = start.widened();
    kernel_.update(exact.spans(), Coefficients::at_step(options, 1));

    // The errors are in units of the gap between the two neighbours.
    std::vector<double> errors[2][kCount];
    for (int step = 1; step <= kSteps; ++step) {
      ReducedSample sample = start;
      kernel_.update(sample.spans(), Coefficients::at_step(options, step));
      for (std::size_t i = 0; i < 2 * kCount; ++i) {
        const int which = i < kCount ? 0 : 1;
        const float wanted = (which == 0 ? exact.exp_avg : exact.exp_avg_sq)[i % kCount];
        const double excess = 1.0 * bits_of(sample.moment(which, i % kCount)) - bits_of(wanted);
        errors[which][i % kCount].push_back(std::ldexp(excess, -start.dropped_bits()));
      }
    }
    for (const auto& moment : errors) {
      double overall = 0;
      for (std::size_t i = 0; i < kCount; ++i) {
        const auto mean = [&](const auto& term) {
          double sum = 0;
          for (int t = 0; t < kSteps; ++t) sum += moment[i][t] * term(t);
          return sum / kSteps;
        };
        const double bias = mean([](int) { return 1.0; });
        overall += bias / kCount;
        ASSERT_NEAR(bias, 0, limit) << i;
        ASSERT_NEAR(mean([&](int t) { return moment[i][(t + 1) % kSteps]; }), 0, limit / 2) << i;
        for (const std::size_t distance : {1, 2, 3, 16, 32}) {
          const std::vector<double>& other = moment[(i + distance) % kCount];
          ASSERT_NEAR(mean([&](int t) { return other[t]; }), 0, limit / 2) << i << '+' << distance;
        }
      }
      EXPECT_NEAR(overall, 0, limit / std::sqrt(kCount));
    }
  }
}

TEST_P(RoundingTest, AStepOfShortWeightsIsThatOf32BitsRoundedForAnyCutAndInstructionSet) {
  const Kernel narrowest(Kernel::available().back());
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run is the same
  for (const WeightBits bits : {WeightBits::Bits24, WeightBits::Bits16}) {
    for (const StateDType state : kReduced) {
      for (const Format& format : every_format()) {
        if (format.weight != DType::BFloat16 || format.mastered) continue;
        const std::size_t count = 1 + (random() % 700);
        const Options options{.decoupled_weight_decay = count % 3 != 0, .seed = count};
        const Coefficients coefficients = Coefficients::at_step(options, 3, count % 2 ? 1.0 : 0.7);
        ShortWeights whole({{format, count, 6}, state}, bits);
        ShortWeights cut = whole;
        ReducedSample exact = whole.wide;
        kernel_.update(exact.spans(), coefficients);
        narrowest.update(whole.spans(), coefficients);
        for (std::size_t i = 0, length = 0; i < count; i += length) {
          length = state == StateDType::Int8 ? kScaleElements : 1 + (random() % 70);
          kernel_.update(cut.spans().slice(i, std::min(length, count - i)), coefficients);
        }
        ASSERT_TRUE(cut.wide.has_bits_of(whole.wide) && cut.bytes == whole.bytes) << format;
        ASSERT_TRUE(whole.wide.first == exact.first && whole.wide.second == exact.second);
        for (std::size_t i = 0; i < count; ++i) {
          ASSERT_LT(std::abs(whole.error(exact.sample, i)), 1) << format << ", " << i;
        }
      }
    }
  }
}

TEST_P(RoundingTest, ShortWeightsRoundWithoutBiasAndApartFromTheirMoments) {
  constexpr std::size_t kCount = 64;
  constexpr int kSteps = 3000;
  const double limit = 2.5 / std::sqrt(kSteps);
  const Options options{.bias_correction = false};
  const Format format{.weight = DType::BFloat16, .grad = DType::BFloat16};
  for (const WeightBits bits : {WeightBits::Bits24, WeightBits::Bits16}) {
    const ShortWeights start({{format, kCount, 3}, StateDType::BFloat16}, bits);
    Sample exact = start.wide.widened();
    kernel_.update(exact.spans(), Coefficients::at_step(options, 1));
    std::vector<double> bias(kCount);
    std::vector<double> covariance(kCount);
    for (int step = 1; step <= kSteps; ++step) {
      ShortWeights sample = start;
      kernel_.update(sample.spans(), Coefficients::at_step(options, step));
      for (std::size_t i = 0; i < kCount; ++i) {
        const double excess = 1.0 * bits_of(sample.wide.moment(0, i)) - bits_of(exact.exp_avg[i]);
        bias[i] += sample.error(exact, i) / kSteps;
        covariance[i] += sample.error(exact, i) * std::ldexp(excess, -16) / kSteps;
      }
    }
    for (std::size_t i = 0; i < kCount; ++i) {
      ASSERT_NEAR(bias[i], 0, limit) << i;
      ASSERT_NEAR(covariance[i], 0, limit / 2) << i;
    }
  }
}

TEST_P(RoundingTest, TheSecondMomentIsRoundedOnceAsByTheCLibrarysFma) {
  // With beta2 = 1/2 the moment becomes fma(g / 2, g, v / 2). An odd g from 4097 to 5792 puts the
  // product on a tie, which a tiny v decides and a sum in double precision would lose.
  Sample sample({}, 8000, 4);
  for (std::size_t i = 0; i < 4000; ++i) {
    sample.set_grad_bits(i, bits_of(static_cast<float>(4097 + (i % 1600))));
    sample.exp_avg_sq[i] = std::ldexp(i % 3 == 0 ? -1.0F : 1.0F, -static_cast<int>(i % 97));
  }
  const Sample before = sample;
  kernel_.update(sample.spans(), Coefficients::at_step({.beta2 = 0.5}, 1));
  int rounded_twice = 0;
  for (std::size_t i = 0; i < sample.count; ++i) {
    const auto g = static_cast<float>(before.grad_value(i));
    const float expected = std::fma(g / 2, g, before.exp_avg_sq[i] / 2);
    ASSERT_EQ(sample.exp_avg_sq[i], expected) << i;
    const double in_double = (0.5 * g * g) + (0.5 * before.exp_avg_sq[i]);
    rounded_twice += static_cast<float>(in_double) != expected ? 1 : 0;
  }
  EXPECT_GT(rounded_twice, 100);
}

TEST_P(RoundingTest, ValuesThatAreNotFiniteStaySoWithTheSameBitsEverywhere) {
  const Kernel narrowest(Kernel::available().back());
  for (const StateDType state : kReduced) {
    for (const Format& format : every_format()) {
      const std::uint32_t infinity = encode(format.grad, HUGE_VALF);
      const std::uint32_t ones = format.grad == DType::Float32 ? 0xffffffff : 0xffff;
      for (const std::uint32_t bad : {ones, ones / 2, infinity + 1, infinity}) {
        ReducedSample sample({format, 70, 5}, state);
        const auto is_bad = [](std::size_t i) { return i == 2 || i == 37 || i == 69; };
        for (std::size_t i = 0; i < 70; ++i) {
          if (is_bad(i)) sample.sample.set_grad_bits(i, bad);
        }
        ReducedSample other = sample;
        for (int step = 1; step <= 2; ++step) {
          kernel_.update(sample.spans(), Coefficients::at_step({}, step));
          narrowest.update(other.spans(), Coefficients::at_step({}, step));
          for (std::size_t i = 0; i < 70; ++i) {
            ASSERT_EQ(std::isnan(decode(format.weight, sample.sample.weight_bits(i))), is_bad(i));
            ASSERT_NE(std::isfinite(sample.moment(0, i)), is_bad(i)) << format << ", " << i;
            ASSERT_NE(std::isfinite(sample.moment(1, i)), is_bad(i)) << format << ", " << i;
          }
          ASSERT_TRUE(sample.has_bits_of(other)) << format;
        }
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, RoundingTest, ::testing::ValuesIn(Kernel::available()),
                         [](const auto& isa) { return std::string(isa.param); });

}  // namespace
}  // namespace hostadam::testing
