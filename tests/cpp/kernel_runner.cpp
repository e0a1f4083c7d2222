// Runs the kernel over arrays on standard input, so that Python can compare an emulated CPU's
// results with torch's. It prints the instruction set that it chose to standard error.
//
// Each request: Request, then weights, then one gradient per step, all raw.
// Each reply: weights, exp_avg, exp_avg_sq, max_exp_avg_sq, master, remainder. Moments and
// remainders of a reduced format fill only the start of their arrays.

#include <cstdint>
#include <iostream>
#include <span>
#include <vector>

#include "hostadam/kernel.h"

namespace {

using hostadam::DType;

struct Request {
  std::int64_t count, steps, weight_dtype, grad_dtype, decoupled, maximize, amsgrad, state_dtype,
      weight_bits;
  double lr, weight_decay;
};

template <class T>
bool read(std::span<T> items) {
  return !!std::cin.read(reinterpret_cast<char*>(items.data()), std::ssize(as_bytes(items)));
}

template <class... Arrays>
void write(const Arrays&... arrays) {
  (std::cout.write(reinterpret_cast<const char*>(arrays.data()),
                   std::ssize(as_bytes(std::span(arrays)))),
   ...);
}

void serve(const hostadam::Kernel& kernel, const Request& request) {
  const auto count = static_cast<std::size_t>(request.count);
  const auto weight_dtype = static_cast<DType>(request.weight_dtype);
  const auto grad_dtype = static_cast<DType>(request.grad_dtype);
  std::vector<std::byte> weight(count * element_bytes(weight_dtype));
  std::vector<std::byte> grad(count * element_bytes(grad_dtype));
  std::vector<float> exp_avg(count);
  std::vector<float> exp_avg_sq(count);
  std::vector<float> most(count);
  std::vector<float> master(count);
  std::vector<std::int16_t> remainder(count);
  const auto state_dtype = static_cast<hostadam::StateDType>(request.state_dtype);
  std::vector<std::int16_t> scales(2 * ((count / hostadam::kScaleElements) + 1));
  const std::int64_t kept_bits = weight_dtype == DType::BFloat16 ? request.weight_bits : 0;
  const hostadam::Spans spans{
      .count = count,
      .weight = weight.data(),
      .weight_dtype = weight_dtype,
      .grad = grad.data(),
      .grad_dtype = grad_dtype,
      .exp_avg = exp_avg.data(),
      .exp_avg_sq = exp_avg_sq.data(),
      .state_dtype = state_dtype,
      .moment_scales = state_dtype == hostadam::StateDType::Int8 ? scales.data() : nullptr,
      .max_exp_avg_sq = request.amsgrad != 0 ? most.data() : nullptr,
      .weight_bits = static_cast<hostadam::WeightBits>(request.weight_bits),
      .remainder = kept_bits == 32 ? remainder.data() : nullptr,
      .master = weight_dtype == DType::Float16 ? master.data() : nullptr,
      .remainder_int8 =
          kept_bits == 24 ? reinterpret_cast<std::int8_t*>(remainder.data()) : nullptr};
  const hostadam::Options options{.lr = request.lr,
                                  .weight_decay = request.weight_decay,
                                  .decoupled_weight_decay = request.decoupled != 0,
                                  .maximize = request.maximize != 0};

  read(std::span(weight));
  for (std::int64_t step = 1; step <= request.steps && read(std::span(grad)); ++step) {
    kernel.update(spans, hostadam::Coefficients::at_step(options, step));
  }
  write(weight, exp_avg, exp_avg_sq, most, master, remainder);
}

}  // namespace

int main() {
  const hostadam::Kernel kernel;
  std::cerr << "isa=" << kernel.isa() << '\n';
  for (Request request{}; read(std::span(&request, 1));) serve(kernel, request);
}
