#include "reference.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <span>

namespace hostadam::testing {
namespace {

std::uint32_t read(const std::vector<std::byte>& array, DType dtype, std::size_t i) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &array[i * element_bytes(dtype)], element_bytes(dtype));
  return bits;
}

void write(std::vector<std::byte>& array, DType dtype, std::size_t i, std::uint32_t bits) {
  std::memcpy(&array[i * element_bytes(dtype)], &bits, element_bytes(dtype));
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return std::ranges::equal(std::as_bytes(std::span(a)), std::as_bytes(std::span(b)));
}

void expect_untouched(const Sample& before, const Sample& after, std::size_t i) {
  ASSERT_EQ(after.weight_bits(i), before.weight_bits(i)) << "margin " << i;
  ASSERT_EQ(after.exp_avg[i], before.exp_avg[i]) << "margin " << i;
  ASSERT_EQ(after.exp_avg_sq[i], before.exp_avg_sq[i]) << "margin " << i;
  ASSERT_EQ(after.max_exp_avg_sq[i], before.max_exp_avg_sq[i]) << "margin " << i;
  ASSERT_EQ(after.master[i], before.master[i]) << "margin " << i;
  ASSERT_EQ(after.remainder[i], before.remainder[i]) << "margin " << i;
}

}  // namespace

double decode(DType dtype, std::uint32_t bits) {
  if (dtype == DType::Float32) return std::bit_cast<float>(bits);
  if (dtype == DType::BFloat16) return std::bit_cast<float>(bits << 16);
  const int exponent = static_cast<int>((bits >> 10) & 31);
  const double fraction = bits & 1023;
  double magnitude =
      std::ldexp(exponent == 0 ? fraction : 1024 + fraction, std::max(exponent, 1) - 25);
  if (exponent == 31) magnitude = fraction == 0 ? HUGE_VAL : std::nan("");
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

std::uint32_t encode(DType dtype, float value) {
  if (dtype == DType::Float32) return std::bit_cast<std::uint32_t>(value);
  const std::uint32_t infinity = dtype == DType::Float16 ? 0x7c00 : 0x7f80;
  const double magnitude = std::abs(value);
  std::uint32_t below = 0;
  for (std::uint32_t bit = 0x4000; bit != 0; bit >>= 1) {
    if ((below | bit) < infinity && decode(dtype, below | bit) <= magnitude) below |= bit;
  }
  const double low = decode(dtype, below);
  const double gap =
      below + 1 < infinity ? decode(dtype, below + 1) - low : low - decode(dtype, below - 1);
  const double excess = magnitude - low;
  const bool up = excess > gap / 2 || (excess == gap / 2 && below % 2 == 1);
  return (below + (up ? 1 : 0)) | (std::signbit(value) ? 0x8000 : 0);
}

std::vector<Format> every_format() {
  std::vector<Format> formats;
  for (const DType grad : {DType::Float32, DType::BFloat16, DType::Float16}) {
    for (const bool amsgrad : {false, true}) {
      formats.push_back({DType::Float32, grad, false, amsgrad});
      formats.push_back({DType::BFloat16, grad, false, amsgrad});
      formats.push_back({DType::BFloat16, grad, true, amsgrad});
      formats.push_back({DType::Float16, grad, true, amsgrad});
    }
  }
  return formats;
}

std::ostream& operator<<(std::ostream& out, const Format& format) {
  return out << "weight dtype " << static_cast<int>(format.weight) << ", grad dtype "
             << static_cast<int>(format.grad) << ", mastered " << format.mastered << ", amsgrad "
             << format.amsgrad;
}

Sample::Sample(Format format_, std::size_t count_, std::uint32_t seed, std::size_t margin_)
    : format(format_), count(count_), margin(margin_) {
  const std::size_t total = count + (2 * margin);
  weight.resize(total * element_bytes(format.weight));
  grad.resize(total * element_bytes(format.grad));
  std::mt19937 random(seed);
  std::uniform_real_distribution<float> uniform(-2.0F, 2.0F);
  for (std::size_t i = 0; i < total; ++i) {
    master.push_back(uniform(random));
    set_weight_bits(i, encode(format.weight, master[i]));
    set_grad_bits(i, encode(format.grad, uniform(random)));
    remainder.push_back(static_cast<std::int16_t>(random()));
    exp_avg.push_back(uniform(random));
    exp_avg_sq.push_back(std::abs(uniform(random)));
    max_exp_avg_sq.push_back(std::abs(uniform(random)));
  }
}

Spans Sample::spans() {
  const bool split = format.weight == DType::BFloat16 && !format.mastered;
  const Spans whole{.weight = weight.data(),
                    .weight_dtype = format.weight,
                    .grad = grad.data(),
                    .grad_dtype = format.grad,
                    .exp_avg = exp_avg.data(),
                    .exp_avg_sq = exp_avg_sq.data(),
                    .max_exp_avg_sq = format.amsgrad ? max_exp_avg_sq.data() : nullptr,
                    .remainder = split ? remainder.data() : nullptr,
                    .master = format.mastered ? master.data() : nullptr};
  return whole.slice(margin, count);
}

std::uint32_t Sample::weight_bits(std::size_t i) const { return read(weight, format.weight, i); }

void Sample::set_weight_bits(std::size_t i, std::uint32_t bits) {
  write(weight, format.weight, i, bits);
}

double Sample::grad_value(std::size_t i) const {
  return decode(format.grad, read(grad, format.grad, i));
}

void Sample::set_grad_bits(std::size_t i, std::uint32_t bits) { write(grad, format.grad, i, bits); }

double Sample::precise_weight(std::size_t i) const {
  if (format.mastered) return master[i];
  if (format.weight == DType::Float32) return decode(DType::Float32, weight_bits(i));
  return decode(DType::Float32, (weight_bits(i) << 16) + remainder[i]);
}

bool Sample::has_bits_of(const Sample& other) const {
  return weight == other.weight && grad == other.grad && remainder == other.remainder &&
         same_bits(exp_avg, other.exp_avg) && same_bits(exp_avg_sq, other.exp_avg_sq) &&
         same_bits(max_exp_avg_sq, other.max_exp_avg_sq) && same_bits(master, other.master);
}

void expect_one_step(const Sample& before, const Sample& after, const Options& options,
                     std::int64_t step, double grad_multiplier) {
  // No result is more than sixteen fp32 roundings from its inputs. Each is relative to the terms
  // that are added, not to their sum.
  constexpr double kRounding = 16 * 0x1p-24;
  const auto t = static_cast<double>(step);
  const double correction1 = options.bias_correction ? 1 - std::pow(options.beta1, t) : 1;
  const double correction2 = options.bias_correction ? 1 - std::pow(options.beta2, t) : 1;
  const double l2 = options.decoupled_weight_decay ? 0 : options.weight_decay;
  ASSERT_EQ(after.grad, before.grad);

  for (std::size_t i = 0; i < before.margin; ++i) {
    expect_untouched(before, after, i);
    expect_untouched(before, after, before.margin + before.count + i);
  }
  for (std::size_t i = before.margin; i < before.margin + before.count; ++i) {
    const double w = before.precise_weight(i);
    const double scaled = before.grad_value(i) * (options.maximize ? -1 : 1) * grad_multiplier;
    const double g = scaled + (l2 * w);
    const double g_terms = std::abs(scaled) + std::abs(l2 * w);
    const double m = (options.beta1 * before.exp_avg[i]) + ((1 - options.beta1) * g);
    const double v = (options.beta2 * before.exp_avg_sq[i]) + ((1 - options.beta2) * g * g);
    ASSERT_NEAR(after.exp_avg[i], m, kRounding * (std::abs(before.exp_avg[i]) + g_terms)) << i;
    ASSERT_NEAR(after.exp_avg_sq[i], v, kRounding * (v + ((1 - options.beta2) * g_terms * g_terms)))
        << i;

    const float old_most = before.max_exp_avg_sq[i];
    const float used =
        before.format.amsgrad ? std::max(old_most, after.exp_avg_sq[i]) : after.exp_avg_sq[i];
    ASSERT_EQ(after.max_exp_avg_sq[i], before.format.amsgrad ? used : old_most) << i;
    const double change =
        options.lr / correction1 * after.exp_avg[i] / (std::sqrt(used / correction2) + options.eps);
    const double kept = 1 - (options.lr * (options.weight_decay - l2));
    ASSERT_NEAR(after.precise_weight(i), (w * kept) - change,
                kRounding * (std::abs(w) + std::abs(change)))
        << i;
    if (before.format.mastered) {
      ASSERT_EQ(after.weight_bits(i), encode(before.format.weight, after.master[i])) << i;
    }
  }
}

}  // namespace hostadam::testing
