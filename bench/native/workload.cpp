#include "workload.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <stdexcept>

namespace hostadam::bench {
namespace {

/// The data repeats after this many elements, so that filling and checking it are quick.
constexpr std::size_t kPeriod = 32 * std::size_t{1021};
using Period = std::array<float, kPeriod>;

/// Multiples of 2^-12 from 0.008 to 0.05 in size, which every format holds exactly.
Period pattern(unsigned seed) {
  std::mt19937 random(seed);
  Period values{};
  for (float& value : values) {
    value = static_cast<float>(32 + (random() % 173)) * (random() % 2 == 0 ? 0x1p-12F : -0x1p-12F);
  }
  return values;
}

}  // namespace

Workload::Workload(const Case& shape) {
  const std::size_t n = shape.elements;
  const auto filled = [&](unsigned seed) {
    const Period values = pattern(seed);
    const std::size_t width = element_bytes(shape.weight);
    auto* data = static_cast<std::byte*>(allocate(n * width));
    for (std::size_t done = 0; done < n; done += kPeriod) {
      Kernel().transfer({std::min(kPeriod, n - done), data + (done * width), shape.weight,
                         values.data(), DType::Float32});
    }
    return data;
  };
  spans = {.count = n,
           .weight = filled(1),
           .weight_dtype = shape.weight,
           .grad = filled(2),
           .grad_dtype = shape.weight,
           .exp_avg = allocate(n * element_bytes(shape.state)),
           .exp_avg_sq = allocate(n * element_bytes(shape.state)),
           .state_dtype = shape.state,
           .weight_bits = shape.weight_bits};
  if (shape.state == StateDType::Int8) {
    spans.moment_scales = static_cast<std::int16_t*>(allocate(((n / kScaleElements) + 1) * 4));
  }
  if (shape.weight_bits == WeightBits::Bits24) {
    spans.remainder_int8 = static_cast<std::int8_t*>(allocate(n));
  } else if (shape.weight == DType::BFloat16 && shape.weight_bits == WeightBits::Bits32) {
    spans.remainder = static_cast<std::int16_t*>(allocate(2 * n));
  }
  if (shape.weight == DType::Float16) spans.master = static_cast<float*>(allocate(4 * n));
}

void* Workload::allocate(std::size_t size_bytes) {
  blocks_.push_back(std::move(allocate_blocks({&size_bytes, 1}).front()));
  return blocks_.back().bytes().data();
}

double Workload::bytes_per_parameter() const {
  const std::size_t weight = element_bytes(spans.weight_dtype);
  const std::size_t extra =
      spans.master != nullptr ? 4 : (static_cast<std::size_t>(spans.weight_bits) / 8) - weight;
  const std::size_t state = (2 * element_bytes(spans.state_dtype)) + extra;
  const double scales = spans.moment_scales != nullptr ? 8.0 / kScaleElements : 0.0;
  return static_cast<double>((3 * weight) + (2 * state)) + scales;
}

void Workload::check(int steps) const {
  // With a constant gradient the corrected moments are g and g^2, so each step moves by lr.
  const double state_error = spans.state_dtype == StateDType::Int8       ? 0.125 * steps
                             : spans.state_dtype == StateDType::BFloat16 ? 0x1p-7 * steps
                                                                         : 1e-5;
  // A weight is below 1/8 in size, where the last place of bf16 is 2^-11.
  const double weight_error = spans.weight_bits == WeightBits::Bits16 ? 0x1p-11 * steps : 4e-4;
  const Period starts = pattern(1);
  const Period grads = pattern(2);
  const double first_share = 1 - std::pow(kOptions.beta1, steps);
  const double second_share = 1 - std::pow(kOptions.beta2, steps);
  Period weight{};
  Period first{};
  Period second{};
  for (std::size_t done = 0; done < spans.count; done += kPeriod) {
    const Spans part = spans.slice(done, std::min(kPeriod, spans.count - done));
    Kernel().transfer({part.count, weight.data(), DType::Float32, part.weight, part.weight_dtype});
    Kernel().convert_moments(
        part, {.count = part.count, .exp_avg = first.data(), .exp_avg_sq = second.data()});
    for (std::size_t i = 0; i < part.count; ++i) {
      const double g = grads[i];
      const double moved = std::copysign(steps * kOptions.lr, g);
      if (std::abs(weight[i] - (starts[i] - moved)) < (kOptions.lr * state_error) + weight_error &&
          std::abs(first[i] - (first_share * g)) < std::abs(first_share * g) * state_error &&
          std::abs(second[i] - (second_share * g * g)) < second_share * g * g * state_error) {
        continue;
      }
      throw std::runtime_error("element " + std::to_string(done + i) + " is wrong");
    }
  }
}

}  // namespace hostadam::bench
