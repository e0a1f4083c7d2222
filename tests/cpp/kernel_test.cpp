#include "hostadam/kernel.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cmath>
#include <limits>
#include <random>
#include <string>

#include "reference.h"

namespace hostadam::testing {
namespace {

constexpr std::size_t kPatterns = 65536;
constexpr Options kHoldStill{.lr = 0, .weight_decay = 0};
/// The same with subnormals kept.
constexpr Options kHoldExactly{.lr = 0, .eps = 1e-30, .weight_decay = 0};

class KernelTest : public ::testing::TestWithParam<std::string_view> {
 protected:
  void step(Sample& sample, const Options& options, std::int64_t number = 1,
            double multiplier = 1.0) const {
    kernel_.update(sample.spans(), Coefficients::at_step(options, number, multiplier));
  }

  Kernel kernel_{GetParam()};
};

TEST_P(KernelTest, EveryFormatLengthAndOffsetMatchesTheReference) {
  for (const Format& format : every_format()) {
    for (std::size_t count = 0; count <= 130; ++count) {
      SCOPED_TRACE(::testing::Message() << format << ", count " << count);
      const Sample before(format, count, count, 33 + (count % 5));
      Sample after = before;
      step(after, {}, 3);
      ASSERT_NO_FATAL_FAILURE(expect_one_step(before, after, {}, 3));
    }
  }
}

TEST_P(KernelTest, RandomOptionsMatchTheReferenceAndTheOtherInstructionSets) {
  const Kernel narrowest(Kernel::available().back());
  const std::vector<Format> formats = every_format();
  for (std::uint32_t seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto unit = [&] { return std::uniform_real_distribution()(random); };
    const Options options{.lr = unit() * 0.1,
                          .beta1 = seed % 7 == 0 ? 0.0 : unit(),
                          .beta2 = 1 - std::pow(10, -4 * unit()),
                          .eps = std::pow(10, -20 * unit()),
                          .weight_decay = unit(),
                          .decoupled_weight_decay = unit() < 0.5,
                          .maximize = unit() < 0.5,
                          .bias_correction = unit() < 0.5};
    const auto number = static_cast<std::int64_t>(std::pow(10, 6 * unit()));
    const double multiplier = std::pow(2, (8 * unit()) - 6);
    SCOPED_TRACE(seed);

    const Sample before(formats[seed % formats.size()], 203, seed, 1);
    Sample after = before;
    step(after, options, number, multiplier);
    ASSERT_NO_FATAL_FAILURE(expect_one_step(before, after, options, number, multiplier));
    Sample other = before;
    narrowest.update(other.spans(), Coefficients::at_step(options, number, multiplier));
    ASSERT_TRUE(after.has_bits_of(other));
  }
}

TEST_P(KernelTest, EveryBFloat16WeightSurvivesAnyOldRemainder) {
  const Sample start({.weight = DType::BFloat16}, kPatterns, 1);
  for (const int remainder : {-32768, -1, 0, 1, 32767}) {
    Sample sample = start;
    for (std::uint32_t bits = 0; bits < kPatterns; ++bits) {
      sample.set_weight_bits(bits, bits);
      sample.remainder[bits] = static_cast<std::int16_t>(remainder);
    }
    step(sample, kHoldExactly);
    for (std::uint32_t bits = 0; bits < kPatterns; ++bits) {
      const double was = decode(DType::BFloat16, bits);
      const double is = decode(DType::BFloat16, sample.weight_bits(bits));
      ASSERT_TRUE(std::isnan(was) ? std::isnan(is) : is == was) << bits << " with " << remainder;
      ASSERT_EQ(sample.remainder[bits], std::isfinite(was) && was != 0 ? remainder : 0) << bits;
    }
  }
}

TEST_P(KernelTest, AStaleMasterYieldsToEveryWeight) {
  for (const DType dtype : {DType::BFloat16, DType::Float16}) {
    Sample sample({.weight = dtype, .mastered = true}, kPatterns, 2);
    for (std::uint32_t bits = 0; bits < kPatterns; ++bits) sample.set_weight_bits(bits, bits);
    // fp16's subnormals are ordinary fp32 numbers, and must survive flushing.
    step(sample, dtype == DType::Float16 ? kHoldStill : kHoldExactly);
    for (std::uint32_t bits = 0; bits < kPatterns; ++bits) {
      const double was = decode(dtype, bits);
      const double is = decode(dtype, sample.weight_bits(bits));
      ASSERT_TRUE(std::isnan(was) ? std::isnan(is) : is == was) << bits;
    }
  }
}

TEST_P(KernelTest, MastersAtAndBesideEveryTieRoundToEven) {
  for (const DType dtype : {DType::BFloat16, DType::Float16}) {
    const std::uint32_t infinity = encode(dtype, HUGE_VALF);
    const std::uint32_t first = dtype == DType::BFloat16 ? 0x80 : 0;
    Sample sample({.weight = dtype, .mastered = true}, std::size_t{3} * (infinity - first), 3);
    for (std::size_t i = 0; i < sample.count; ++i) {
      const auto below = static_cast<std::uint32_t>(first + (i / 3));
      const double low = decode(dtype, below);
      const double gap =
          below + 1 < infinity ? decode(dtype, below + 1) - low : low - decode(dtype, below - 1);
      const auto tie = std::bit_cast<std::uint32_t>(static_cast<float>(low + (gap / 2)));
      const auto value = std::bit_cast<float>(static_cast<std::uint32_t>(tie + (i % 3) - 1));
      sample.master[i] = below % 4 < 2 ? value : -value;
      sample.set_weight_bits(i, encode(dtype, sample.master[i]));
    }
    const Sample before = sample;
    step(sample, kHoldStill);
    EXPECT_EQ(sample.weight, before.weight);
    EXPECT_EQ(sample.master, before.master);
  }
}

TEST_P(KernelTest, ACopyAndAClearedGradientLeaveTheUpdateAsItWas) {
  for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float16}) {
    for (const std::size_t count : {0, 1, 31, 32, 255, 257, 1000}) {
      Sample plain({.amsgrad = true}, count, 8, 2);
      Sample folded = plain;
      Sample copy({.weight = dtype}, count, 9, 2);
      Sample expected_copy = copy;
      step(plain, {});
      for (std::size_t i = 2; i < count + 2; ++i) {
        plain.set_grad_bits(i, 0);
        expected_copy.set_weight_bits(i,
                                      encode(dtype, static_cast<float>(plain.precise_weight(i))));
      }

      Spans spans = folded.spans();
      spans.copy = copy.spans().weight;
      spans.copy_dtype = dtype;
      spans.clear_grad = true;
      kernel_.update(spans, Coefficients::at_step({}, 1));
      EXPECT_TRUE(folded.has_bits_of(plain)) << count;
      EXPECT_EQ(copy.weight, expected_copy.weight) << count;
    }
  }
}

TEST_P(KernelTest, ANanGradientWithAFullPayloadGivesNanWeights) {
  for (Format format : every_format()) {
    format.grad = DType::Float32;
    Sample sample(format, 40, 4);
    sample.set_grad_bits(0, 0x7fffffff);
    sample.set_grad_bits(39, 0xffffffff);
    step(sample, {});
    for (std::size_t i = 0; i < sample.count; ++i) {
      EXPECT_EQ(std::isnan(decode(format.weight, sample.weight_bits(i))), i == 0 || i == 39)
          << format << ", element " << i;
    }
  }
}

TEST_P(KernelTest, SubnormalMomentsAreFlushedUnlessEpsIsTiny) {
  Sample start({}, 1, 5);
  start.set_grad_bits(0, 0);
  start.exp_avg_sq[0] = 1e-40F;
  Sample usual = start;
  step(usual, {});
  EXPECT_EQ(usual.exp_avg_sq[0], 0.0F);
  step(start, {.eps = 0});
  EXPECT_GT(start.exp_avg_sq[0], 0.0F);
  EXPECT_TRUE(std::isfinite(start.precise_weight(0)));
}

TEST_P(KernelTest, TheCallersFloatModeIsNeitherUsedNorChanged) {
  Sample nearest({}, 100, 6);
  Sample upward = nearest;
  const Coefficients coefficients = Coefficients::at_step({}, 1);
  kernel_.update(nearest.spans(), coefficients);
  std::fesetround(FE_UPWARD);
  kernel_.update(upward.spans(), coefficients);
  const volatile float tiny = std::numeric_limits<float>::denorm_min();
  const volatile float quarter_rounded_up = tiny / 4;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(std::bit_cast<std::uint32_t>(float{quarter_rounded_up}), 1U);
  EXPECT_TRUE(upward.has_bits_of(nearest));
}

TEST_P(KernelTest, SumOfSquaresMatchesDoubleArithmeticAndTheOtherInstructionSets) {
  const Kernel narrowest(Kernel::available().back());
  for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float16}) {
    for (const std::size_t count : {0, 1, 31, 32, 33, 4095, 4097, 20001}) {
      Sample sample({.grad = dtype}, count, 7, 3);
      double expected = 0;
      for (std::size_t i = 0; i < count; ++i) expected += std::pow(sample.grad_value(i + 3), 2);
      const double sum = kernel_.sum_of_squares(sample.spans().grad, dtype, count);
      EXPECT_NEAR(sum, expected, expected * static_cast<double>(count) * 0x1p-52) << count;
      EXPECT_EQ(sum, narrowest.sum_of_squares(sample.spans().grad, dtype, count)) << count;
    }
  }
}

TEST_P(KernelTest, TransferCopiesOrAddsBetweenAnyTwoFormats) {
  const std::vector<DType> dtypes = {DType::Float32, DType::BFloat16, DType::Float16};
  for (const DType to : dtypes) {
    for (const DType from : dtypes) {
      for (const std::size_t count : {0, 1, 32, 33, 130}) {
        for (const bool add : {false, true}) {
          Sample source({.grad = from}, count, 1, 3);
          Sample target({.grad = to}, count, 2, 3);
          Sample expected = target;
          for (std::size_t i = 3; i < count + 3; ++i) {
            const double sum = source.grad_value(i) + (add ? target.grad_value(i) : 0.0);
            expected.set_grad_bits(i, encode(to, static_cast<float>(sum)));
          }
          kernel_.transfer({.count = count,
                            .to = &target.grad[3 * element_bytes(to)],
                            .to_dtype = to,
                            .from = source.spans().grad,
                            .from_dtype = from,
                            .add = add});
          EXPECT_EQ(target.grad, expected.grad) << count;
        }
      }
    }
  }
}

TEST_P(KernelTest, AStochasticSumKeepsWhatRoundingToNearestLoses) {
  constexpr std::size_t kCount = 4099;
  constexpr int kMicroBatches = 256;
  for (const DType from : {DType::Float32, DType::BFloat16, DType::Float16}) {
    // Each term is an eighth of the last place of a sum, which stays between 1 and 2.
    Sample term({.grad = from}, kCount, 1);
    for (std::size_t i = 0; i < kCount; ++i) term.set_grad_bits(i, encode(from, 0x1p-10F));
    std::vector<std::uint16_t> sum(kCount, 0x3f80);
    for (int micro_batch = 0; micro_batch < kMicroBatches; ++micro_batch) {
      kernel_.transfer({kCount, sum.data(), DType::BFloat16, term.grad.data(), from, true,
                        accumulation_noise_key(0, 1, micro_batch)});
    }
    // Each element has made a binomial number of steps.
    const double variance = kMicroBatches * (1.0 / 8) * (7.0 / 8);
    double squares = 0;
    for (const std::uint16_t bits : sum)
      squares += std::pow(bits - 0x3f80 - (kMicroBatches / 8), 2);
    EXPECT_NEAR(squares / kCount, variance, variance / 4);
  }
}

TEST_P(KernelTest, AStochasticSumIsANeighbourOfTheExactOneForAnyCutAndInstructionSet) {
  constexpr std::size_t kCount = 300;
  const Kernel narrowest(Kernel::available().back());
  for (const DType from : {DType::Float32, DType::BFloat16, DType::Float16}) {
    Sample term({.grad = from}, kCount, 1);
    term.set_grad_bits(5, 0xffffffff);
    term.set_grad_bits(6, encode(from, -HUGE_VALF));
    const Sample start({.grad = DType::BFloat16}, kCount, 2);
    const auto sum_in_runs = [&](const Kernel& kernel, std::size_t length) {
      Sample sum = start;
      for (std::size_t i = 0; i < kCount; i += length) {
        kernel.transfer({std::min(length, kCount - i), &sum.grad[2 * i], DType::BFloat16,
                         &term.grad[i * element_bytes(from)], from, true,
                         accumulation_noise_key(7, 3, 1), i});
      }
      return sum;
    };
    const Sample whole = sum_in_runs(narrowest, kCount);
    for (std::size_t length = 1; length <= 100; ++length) {
      ASSERT_EQ(sum_in_runs(kernel_, length).grad, whole.grad) << length;
    }
    EXPECT_TRUE(std::isnan(whole.grad_value(5)));
    EXPECT_EQ(whole.grad_value(6), -HUGE_VAL);
    for (std::size_t i = 7; i < kCount; ++i) {
      const auto bits = [](double value) {
        return std::bit_cast<std::int32_t>(static_cast<float>(value));
      };
      const double exact = start.grad_value(i) + term.grad_value(i);
      ASSERT_LT(std::abs(bits(whole.grad_value(i)) - bits(exact)), 1 << 16) << i;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, KernelTest, ::testing::ValuesIn(Kernel::available()),
                         [](const auto& isa) { return std::string(isa.param); });

TEST(KernelArguments, AreRefusedWhereTheFormulaHasNoMeaning) {
  EXPECT_THROW(Kernel("mmx"), std::invalid_argument);
  EXPECT_THROW(Coefficients::at_step({}, 0), std::invalid_argument);
  EXPECT_THROW(Coefficients::at_step({.lr = std::nan("")}, 1), std::invalid_argument);
  EXPECT_THROW(Coefficients::at_step({.beta2 = 1}, 1), std::invalid_argument);
  EXPECT_THROW(Coefficients::at_step({}, 1, HUGE_VAL), std::invalid_argument);
  Sample unmastered({.weight = DType::Float16}, 1, 0);
  EXPECT_THROW(unmastered.spans().validate(), std::invalid_argument);
  Sample split({.weight = DType::BFloat16}, 1, 0);
  Spans spans = split.spans();
  spans.weight_bits = WeightBits::Bits16;
  EXPECT_THROW(spans.validate(), std::invalid_argument);
  spans.remainder = nullptr;
  EXPECT_NO_THROW(spans.validate());
  spans.weight_bits = WeightBits::Bits24;
  EXPECT_THROW(spans.validate(), std::invalid_argument);
}

}  // namespace
}  // namespace hostadam::testing
