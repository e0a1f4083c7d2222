#include "timed_launch.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/empty_strided.h>
#include <c10/cuda/CUDAStream.h>

#include <cstring>

#include "../machine.h"
#include "roofline.h"

namespace simulated_gpu {
namespace {

using at::Tensor;

void charge(c10::DeviceIndex device, double flops, double bytes) {
  CUstream handle = c10::cuda::getCurrentCUDAStream(device).stream();
  Entry entry;
  Stream& stream = *machine().resolve(handle, device);
  machine().timing_of(stream).launch(entry, stream, flops, bytes);
}

/// A small float that a skipped kernel has written is 1, which suits a loss and a norm. Any other
/// small value is 0, which suits a flag and an index.
void make_up_values(const Tensor& tensor) {
  const bool is_readable = tensor.is_cuda() && tensor.numel() > 0 &&
                           tensor.nbytes() <= kMostExactBytes &&
                           tensor.is_non_overlapping_and_dense();
  if (!is_readable) return;
  void* const values = backing(tensor.data_ptr());
  if (!tensor.is_floating_point()) {
    std::memset(values, 0, tensor.nbytes());
    return;
  }
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "fill", [&] {
    std::fill_n(static_cast<scalar_t*>(values), tensor.numel(), scalar_t(1));
  });
}

c10::DeviceIndex device_of(std::span<const c10::IValue> arguments) {
  c10::DeviceIndex device = c10::cuda::current_device();
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const Tensor& tensor) {
      if (tensor.is_cuda()) device = tensor.device().index();
    });
  }
  return device;
}

}  // namespace

bool launch_timed(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = std::span<const c10::IValue>(*stack).last(schema.arguments().size());
  const Work& work = work_of(op, arguments);
  const c10::DeviceIndex device = device_of(arguments);
  charge(device, work.flops, work.bytes);
  if (!work.is_skipped) return false;

  torch::jit::Stack written;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(schema.arguments()[i])) continue;
    if (schema.arguments()[i].is_out() && arguments[i].isTensor()) {
      const at::IntArrayRef sizes = work.arguments[i].toTensor().sizes();
      if (arguments[i].toTensor().sizes() != sizes) arguments[i].toTensor().resize_(sizes);
    }
    for_each_tensor(arguments[i], make_up_values);
    written.push_back(arguments[i]);
  }
  torch::jit::drop(*stack, arguments.size());

  const auto allocate = [&](const Tensor& meta) {
    const auto options = meta.options().device(c10::Device(c10::kCUDA, device));
    Tensor result = at::empty_strided(meta.sizes(), meta.strides(), options);
    make_up_values(result);
    return result;
  };
  // An operator returns the arguments that it has written in their order.
  auto next = written.begin();
  for (std::size_t i = 0; i < schema.returns().size(); ++i) {
    stack->push_back(is_written(schema.returns()[i]) ? *next++
                                                     : map_tensors(work.results[i], allocate));
  }
  return true;
}

bool launch_timed_copy(const Tensor& target, const Tensor& source) {
  const std::size_t bytes = traffic_bytes(target) + traffic_bytes(source);
  charge(target.device().index(), 0, static_cast<double>(bytes));
  if (!is_large(target) && !is_large(source)) return false;
  make_up_values(target);
  return true;
}

}  // namespace simulated_gpu
