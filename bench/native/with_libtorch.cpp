#include <ATen/Parallel.h>

#include <memory>

#include "hostadam/libtorch.h"
#include "workload.h"

namespace hostadam::bench {
namespace {

at::Tensor view(const Spans& spans, const void* data) {
  const at::ScalarType dtype = spans.weight_dtype == DType::Float32    ? at::kFloat
                               : spans.weight_dtype == DType::BFloat16 ? at::kBFloat16
                                                                       : at::kHalf;
  return at::from_blob(const_cast<void*>(data), {static_cast<std::int64_t>(spans.count)}, dtype);
}

}  // namespace

std::function<void()> libtorch_recipe(Workload& workload, int threads) {
  at::set_num_threads(threads);
  const at::Tensor weight = view(workload.spans, workload.spans.weight);
  const at::Tensor grad = view(workload.spans, workload.spans.grad);
  const auto zeros = [&] {
    return at::from_blob(workload.allocate(4 * workload.spans.count), weight.sizes(), at::kFloat);
  };
  const bool widens = weight.scalar_type() != at::kFloat;
  return [=, master = widens ? zeros().copy_(weight) : weight, wide_grad = widens ? zeros() : grad,
          first = zeros(), second = zeros(), step = at::zeros({})] {
    if (widens) wide_grad.copy_(grad);
    step.add_(1);
    at::_fused_adamw_({master}, {wide_grad}, {first}, {second}, {}, {step}, kOptions.lr,
                      kOptions.beta1, kOptions.beta2, kOptions.weight_decay, kOptions.eps, false,
                      false);
    if (widens) weight.copy_(master);
  };
}

std::function<void()> libtorch_front_end(Workload& workload, const Case& shape) {
  const at::Tensor weight = view(workload.spans, workload.spans.weight);
  weight.mutable_grad() = view(workload.spans, workload.spans.grad);
  const libtorch::Settings settings{.state_dtype = shape.state,
                                    .engine = {.num_threads = shape.threads, .isa = shape.isa},
                                    .weight_bits = shape.weight_bits};
  const auto optimizer =
      std::make_shared<libtorch::AdamW>(std::vector{weight}, kOptions.lr, settings);
  return [optimizer] { optimizer->step(); };
}

}  // namespace hostadam::bench
