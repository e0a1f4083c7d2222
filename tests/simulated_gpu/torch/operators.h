#pragma once

// What the simulator asks of ATen's operators and their arguments.

#include <ATen/EmptyTensor.h>
#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <initializer_list>
#include <string_view>

namespace simulated_gpu {

inline constexpr std::string_view kNamespace = "aten::";

inline bool is_one_of(const c10::OperatorHandle& op,
                      std::initializer_list<std::string_view> names) {
  const auto name = std::string_view(op.schema().name()).substr(kNamespace.size());
  return std::ranges::find(names, name) != names.end();
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

inline std::size_t extent_bytes(const at::Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
}

/// Applies `convert` to a tensor or to each tensor of a list.
template <class Convert>
c10::IValue map_tensors(const c10::IValue& value, const Convert& convert) {
  const auto one = [&](const c10::IValue& item) -> c10::IValue {
    return item.isTensor() && item.toTensor().defined() ? convert(item.toTensor()) : item;
  };
  if (!value.isTensorList() && !value.isOptionalTensorList()) return one(value);
  auto list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, one(list.get(i)));
  return list;
}

/// Calls `visit` with a tensor or with each tensor of a list.
template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  }
}

/// Runs the operator's kernel for one backend, and nothing that is layered above it.
inline void call_kernel(const c10::OperatorHandle& op, c10::DispatchKey backend,
                        torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(backend), stack);
}

}  // namespace simulated_gpu
