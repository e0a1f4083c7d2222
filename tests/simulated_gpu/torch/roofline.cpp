#include "roofline.h"

#include <cstdio>
#include <string>
#include <unordered_map>

#include "../timing.h"

namespace simulated_gpu {
namespace {

using at::Tensor;
using c10::IValue;
using Arguments = std::span<const IValue>;

constexpr std::int64_t kMostExactFloats = 1024;

/// Only matrix products and attention count, since memory bounds every other kernel.
double count_flops(const c10::OperatorHandle& op, Arguments arguments) {
  const c10::FunctionSchema& schema = op.schema();
  const auto elements = [](const IValue& value) {
    return static_cast<double>(value.toTensor().numel());
  };
  const auto length = [](const IValue& value, int dim) {
    return static_cast<double>(value.toTensor().size(dim));
  };
  if (is_one_of(op, {"mm", "bmm", "_grouped_mm"})) {
    return 2 * elements(arguments[0]) * length(arguments[1], -1);
  }
  if (is_one_of(op, {"addmm", "baddbmm"})) {
    return 2 * elements(arguments[1]) * length(arguments[2], -1);
  }
  if (!schema.name().starts_with("aten::_scaled_dot_product_")) return 0;

  const auto named = [&](const char* name) -> const IValue& {
    return arguments[schema.argumentIndexWithName(name).value_or(0)];
  };
  // The backward computes the scores again, and then four more products.
  const double products = schema.name().ends_with("_backward") ? 5 : 2;
  const double unmasked = named("is_causal").toBool() ? 0.5 : 1;
  return 2 * products * unmasked * elements(named("query")) * length(named("key"), -2);
}

double count_bytes(const c10::OperatorHandle& op, const Work& work) {
  const auto bytes_of = [](const IValue& value) {
    std::size_t bytes = 0;
    for_each_tensor(value, [&](const Tensor& tensor) { bytes += traffic_bytes(tensor); });
    return static_cast<double>(bytes);
  };
  double read = 0;
  double written = 0;
  for (std::size_t i = 0; i < work.arguments.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    if (!argument.is_out()) read += bytes_of(work.arguments[i]);
    // A fused optimizer writes its gradients only to unscale them.
    if (is_written(argument) && argument.name() != "grads") written += bytes_of(work.arguments[i]);
  }
  for (std::size_t i = 0; i < work.results.size(); ++i) {
    if (!is_written(op.schema().returns()[i])) written += bytes_of(work.results[i]);
  }
  if (is_one_of(op, {"fill_", "normal_", "uniform_", "nll_loss_backward"})) return written;
  const bool reads_only_what_it_picks =
      is_one_of(op, {"index", "index_select", "gather", "nll_loss_forward"});
  return written + (reads_only_what_it_picks ? written : read);
}

IValue without_values(const IValue& value) {
  if (value.isGenerator()) return {};
  if (value.isDevice()) return c10::Device(c10::kMeta);
  return map_tensors(value, [](const Tensor& tensor) -> Tensor {
    if (!tensor.is_cuda()) return tensor;
    return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
  });
}

bool is_in_place(const c10::OperatorHandle& op) { return op.schema().name().ends_with('_'); }

/// Returns false if the shapes depend on the values, or the operator has no meta kernel.
bool infer_results(const c10::OperatorHandle& op, Work& work) {
  if (is_in_place(op)) return true;
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  torch::jit::Stack stack = work.arguments;
  try {
    call_kernel(op, c10::DispatchKey::Meta, &stack);
  } catch (const std::exception&) {
    return false;
  }
  work.results = std::move(stack);
  return true;
}

Work analyse(const c10::OperatorHandle& op, Arguments arguments) {
  Work work;
  std::ranges::transform(arguments, std::back_inserter(work.arguments), without_values);
  const bool has_shapes = infer_results(op, work);
  work.flops = count_flops(op, arguments);
  work.bytes = count_bytes(op, work);

  bool has_a_large_tensor = false;
  for (const torch::jit::Stack* values : {&work.arguments, &work.results}) {
    for (const IValue& value : *values) {
      for_each_tensor(value, [&](const Tensor& tensor) { has_a_large_tensor |= is_large(tensor); });
    }
  }
  work.is_skipped = has_a_large_tensor && has_shapes;
  if (has_a_large_tensor && !has_shapes) {
    std::fprintf(stderr, "simulated GPU: the CPU has to compute a large %s, which slows the job\n",
                 op.schema().name().c_str());
  }
  return work;
}

/// Describes everything about a call that can change the shapes of its results.
std::string signature(const c10::OperatorHandle& op, Arguments arguments) {
  std::string text;
  const auto append = [&](auto part) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): a part may be an address
    text.append(reinterpret_cast<const char*>(&part), sizeof(part));
  };
  const auto append_item = [&](const IValue& item) {
    if (item.isTensor() && item.toTensor().defined()) {
      const Tensor& tensor = item.toTensor();
      append(tensor.scalar_type());
      std::ranges::for_each(tensor.sizes(), append);
      std::ranges::for_each(tensor.strides(), append);
    } else if (item.isScalar() && !is_in_place(op)) {
      append(item.isDouble());
      append(item.toScalar().toComplexDouble());
    } else if (item.isString()) {
      text += item.toStringRef();
    }
    text += ',';
  };
  for (const IValue& value : arguments) {
    std::ranges::for_each(value.isList() ? value.toListRef() : c10::ArrayRef(value), append_item);
    text += ';';
  }
  append(&op.schema());
  return text;
}

}  // namespace

std::size_t traffic_bytes(const Tensor& tensor) {
  return std::min(tensor.nbytes(), extent_bytes(tensor));
}

bool is_large(const Tensor& tensor) {
  return traffic_bytes(tensor) > kMostExactBytes ||
         (tensor.is_floating_point() && tensor.numel() > kMostExactFloats);
}

const Work& work_of(const c10::OperatorHandle& op, Arguments arguments) {
  // Many meta kernels are in Python, and take far longer than the launch that is being simulated.
  // The table is never freed, since its tensors could outlive torch.
  thread_local auto* const known = new std::unordered_map<std::string, Work>;
  std::string key = signature(op, arguments);
  if (const auto found = known->find(key); found != known->end()) return found->second;
  return known->emplace(std::move(key), analyse(op, arguments)).first->second;
}

}  // namespace simulated_gpu
