#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "../race_detector.h"

namespace simulated_gpu {

/// One CUDA operator call, which a CPU kernel carries out on the same bytes.
class Launch {
 public:
  /// `name` must live for good.
  explicit Launch(const char* name) : name_(name) {}

  /// Replaces the CUDA tensors in an argument with CPU aliases, and a CUDA device with the CPU.
  c10::IValue to_cpu(const c10::IValue& argument, Use use);
  /// Runs the stream's earlier work, and shows the race detector what the call touches.
  void start();
  /// Resizes each `out=` argument whose alias the kernel has resized.
  void resize_outputs();
  /// Gives back the argument that the kernel returned, or copies a new tensor to the device.
  c10::IValue to_cuda(const c10::IValue& result);

  [[nodiscard]] c10::Device device();
  /// Whether an argument is a CPU tensor that a CUDA kernel would refuse, so not a plain scalar.
  [[nodiscard]] bool has_cpu_tensor() const { return has_cpu_tensor_; }

 private:
  struct Argument {
    at::Tensor tensor;
    at::Tensor alias;
    Use use;
  };

  at::Tensor to_cpu(const at::Tensor& tensor, Use use);
  at::Tensor to_cuda(const at::Tensor& result);
  void place_on(c10::Device device);
  at::Tensor alias_of(const at::Tensor& tensor);
  void run_kernel(const std::vector<Argument>& touched);
  void write(const at::Tensor& target, const at::Tensor& values);

  const char* name_;
  std::optional<c10::Device> device_;
  bool has_cpu_tensor_ = false;
  std::vector<Argument> arguments_;
  /// Tensors that share a storage keep sharing one, since kernels check for overlap that way.
  std::map<const void*, c10::Storage> storages_;
};

}  // namespace simulated_gpu
