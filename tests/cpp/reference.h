#pragma once

// Test tensors, and Adam in plain double arithmetic to compare them with.

#include <cstdint>
#include <ostream>
#include <vector>

#include "hostadam/kernel.h"

namespace hostadam::testing {

/// From the definitions of the formats, sharing nothing with the kernel's conversions.
double decode(DType dtype, std::uint32_t bits);
/// To nearest, ties to even.
std::uint32_t encode(DType dtype, float value);

struct Format {
  DType weight = DType::Float32;
  DType grad = DType::Float32;
  bool mastered = false;
  bool amsgrad = false;
};
std::vector<Format> every_format();
std::ostream& operator<<(std::ostream& out, const Format& format);

/// Random weights, gradients and state, with `margin` further elements on either side.
struct Sample {
  Sample(Format format, std::size_t count, std::uint32_t seed, std::size_t margin = 0);

  [[nodiscard]] Spans spans();
  [[nodiscard]] std::uint32_t weight_bits(std::size_t i) const;
  void set_weight_bits(std::size_t i, std::uint32_t bits);
  [[nodiscard]] double grad_value(std::size_t i) const;
  void set_grad_bits(std::size_t i, std::uint32_t bits);
  /// The fp32 value that the weight and its extra state hold together.
  [[nodiscard]] double precise_weight(std::size_t i) const;
  [[nodiscard]] bool has_bits_of(const Sample& other) const;

  Format format;
  std::size_t count;
  std::size_t margin;
  std::vector<std::byte> weight;
  std::vector<std::byte> grad;
  std::vector<float> exp_avg;
  std::vector<float> exp_avg_sq;
  std::vector<float> max_exp_avg_sq;
  std::vector<float> master;
  std::vector<std::int16_t> remainder;
};

/// Fails the test unless each element of `after` is one step on from `before`, margins untouched.
void expect_one_step(const Sample& before, const Sample& after, const Options& options,
                     std::int64_t step, double grad_multiplier = 1.0);

}  // namespace hostadam::testing
