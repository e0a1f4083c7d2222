#include <cmath>
#include <sstream>
#include <stdexcept>

#include "hostadam/kernel.h"

namespace hostadam {
namespace {

void require(bool holds, const char* name, const char* expected, double value) {
  if (holds) return;
  std::ostringstream message;
  message << name << " must be " << expected << ", but is " << value;
  throw std::invalid_argument(message.str());
}

/// The output function of SplitMix64.
std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31);
}

/// Each use of noise within a step is a stream of its own, so that their errors are independent.
constexpr std::uint64_t kWeightStream = 1;
constexpr std::uint64_t kFirstAccumulationStream = 2;

std::uint64_t step_key(std::uint64_t seed, std::int64_t step) {
  return scramble(scramble(seed) + static_cast<std::uint64_t>(step));
}

}  // namespace

std::uint64_t accumulation_noise_key(std::uint64_t seed, std::int64_t step,
                                     std::uint64_t micro_batch) {
  return scramble(step_key(seed, step) + kFirstAccumulationStream + micro_batch);
}

void Options::validate() const {
  // A scheduler may round lr to just below zero, and torch lets it.
  require(std::isfinite(lr), "lr", "finite", lr);
  require(beta1 >= 0.0 && beta1 < 1.0, "betas[0]", "in [0, 1)", beta1);
  require(beta2 >= 0.0 && beta2 < 1.0, "betas[1]", "in [0, 1)", beta2);
  require(eps >= 0.0, "eps", "at least 0", eps);
  require(std::isfinite(weight_decay), "weight_decay", "finite", weight_decay);
}

Coefficients Coefficients::at_step(const Options& options, std::int64_t step,
                                   double grad_multiplier) {
  const auto& [lr, beta1, beta2, eps, weight_decay, decoupled, maximize, corrected, seed] = options;
  const auto t = static_cast<double>(step);
  options.validate();
  require(step >= 1, "step", "at least 1", t);
  require(std::isfinite(grad_multiplier), "the gradient multiplier", "finite", grad_multiplier);

  const double correction1 = corrected ? 1.0 - std::pow(beta1, t) : 1.0;
  const double correction2 = corrected ? 1.0 - std::pow(beta2, t) : 1.0;
  return {
      .grad_multiplier = static_cast<float>(maximize ? -grad_multiplier : grad_multiplier),
      .coupled_decay = static_cast<float>(decoupled ? 0.0 : weight_decay),
      .decoupled_factor = static_cast<float>(decoupled ? 1.0 - (lr * weight_decay) : 1.0),
      .beta1 = static_cast<float>(beta1),
      .one_minus_beta1 = static_cast<float>(1.0 - beta1),
      .beta2 = static_cast<float>(beta2),
      .one_minus_beta2 = static_cast<float>(1.0 - beta2),
      .inverse_sqrt_correction2 = static_cast<float>(1.0 / std::sqrt(correction2)),
      .eps = static_cast<float>(eps),
      .step_size = static_cast<float>(lr / correction1),
      .noise_key = step_key(seed, step),
      .weight_noise_key = scramble(step_key(seed, step) + kWeightStream),
  };
}

}  // namespace hostadam
