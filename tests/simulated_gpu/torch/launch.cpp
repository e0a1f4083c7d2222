#include "launch.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <mutex>

#include "../machine.h"
#include "operators.h"

namespace simulated_gpu {

using at::Tensor;

namespace {

/// The allocator's lock orders the thread that gets a block after the one that freed it.
void follow_the_allocator() {
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const auto& event) {
    if (event.action_ != std::remove_cvref_t<decltype(event)>::ALLOC) return;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    simulation_hand_over(reinterpret_cast<const void*>(event.addr_), event.size_);
  });
}

}  // namespace

c10::IValue Launch::to_cpu(const c10::IValue& argument, Use use) {
  if (argument.isDevice() && argument.toDevice().is_cuda()) {
    place_on(argument.toDevice());
    return c10::Device(c10::kCPU);
  }
  return map_tensors(argument, [&](const Tensor& tensor) { return to_cpu(tensor, use); });
}

Tensor Launch::to_cpu(const Tensor& tensor, Use use) {
  if (!tensor.is_cuda()) {
    has_cpu_tensor_ |= use == Use::Write || (tensor.dim() > 0 && tensor.numel() > 0);
    return tensor;
  }
  place_on(tensor.device());
  const auto same = std::ranges::find_if(
      arguments_, [&](const Argument& earlier) { return earlier.tensor.is_same(tensor); });
  Tensor alias = same != arguments_.end() ? same->alias : alias_of(tensor);
  arguments_.push_back({.tensor = tensor, .alias = alias, .use = use});
  return alias;
}

void Launch::start() { run_kernel(arguments_); }

void Launch::resize_outputs() {
  for (const auto& [tensor, alias, use] : arguments_) {
    if (use == Use::Read) continue;
    if (alias.sizes() == tensor.sizes() && alias.strides() == tensor.strides()) continue;
    const Tensor values = alias.clone();
    tensor.resize_(alias.sizes()).as_strided_(alias.sizes(), alias.strides());
    write(tensor, values);
  }
}

c10::IValue Launch::to_cuda(const c10::IValue& result) {
  return map_tensors(result, [&](const Tensor& tensor) { return to_cuda(tensor); });
}

Tensor Launch::to_cuda(const Tensor& result) {
  for (const Argument& argument : arguments_) {
    if (argument.use == Use::Write && argument.alias.is_same(result)) return argument.tensor;
  }
  const Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
  Tensor copy = at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(device()));
  write(copy, dense);
  return copy;
}

c10::Device Launch::device() {
  return device_ ? *device_ : device_.emplace(c10::kCUDA, c10::cuda::current_device());
}

void Launch::place_on(c10::Device device) {
  if (!device.has_index()) device.set_index(c10::cuda::current_device());
  const c10::Device known = device_.value_or(device);
  TORCH_CHECK(known == device, "Expected all tensors to be on the same device, but ", name_,
              " got ", known, " and ", device);
  device_ = device;
}

Tensor Launch::alias_of(const Tensor& tensor) {
  const c10::Storage& original = tensor.storage();
  const std::size_t offset_bytes = tensor.storage_offset() * tensor.itemsize();
  TORCH_CHECK(tensor.numel() == 0 || offset_bytes + extent_bytes(tensor) <= original.nbytes(),
              "an illegal memory access in ", name_, ": the tensor's storage was freed");
  c10::Storage& storage = storages_[original.unsafeGetStorageImpl()];
  if (!storage) {
    storage = c10::Storage(c10::Storage::use_byte_size_t(), original.nbytes(),
                           c10::DataPtr(backing(original.data()), c10::kCPU),
                           c10::GetCPUAllocator(), /*resizable=*/true);
  }
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void Launch::run_kernel(const std::vector<Argument>& touched) {
  if (machine().is_timed()) return;
  const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(device().index());
  CUstream handle = current.stream();
  // The allocator takes no tracker before torch has set CUDA up.
  static std::once_flag is_following;
  std::call_once(is_following, follow_the_allocator);
  const Entry entry;
  Stream& stream = *machine().resolve(handle, current.device_index());
  stream.begin(machine().host.on(stream));
  stream.run_until(stream.tick());
  for (const auto& [tensor, alias, use] : touched) {
    machine().detector.access(stream, use, tensor.const_data_ptr(), extent_bytes(tensor), name_);
  }
}

void Launch::write(const Tensor& target, const Tensor& values) {
  // A resize may have moved the storage.
  storages_.erase(target.storage().unsafeGetStorageImpl());
  const Tensor alias = alias_of(target);
  // This is an operation of its own, because a real kernel starts after its output is allocated,
  // and another thread may have freed that memory only just now.
  run_kernel({{.tensor = target, .alias = alias, .use = Use::Write}});
  alias.copy_(values);
}

}  // namespace simulated_gpu
