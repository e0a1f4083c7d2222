#include "kernels.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include "../machine.h"
#include "launch.h"
#include "operators.h"
#include "timed_launch.h"

namespace simulated_gpu {
namespace {

using at::Tensor;

bool launches_no_kernel(const c10::OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  const c10::AliasInfo* alias = returns.empty() ? nullptr : returns[0].alias_info();
  const bool is_view = alias != nullptr && !alias->isWrite();
  return is_view ||
         is_one_of(op, {"empty", "empty_strided", "_efficientzerotensor", "resize_", "set_",
                        "is_set_to", "zero_", "_local_scalar_dense", "record_stream", "is_pinned",
                        "_pin_memory", "_fused_sdp_choice"});
}

bool takes_cpu_indices(const c10::OperatorHandle& op) {
  return is_one_of(op, {"index", "_unsafe_index", "index_put_", "_index_put_impl_"});
}

bool blocks_the_host(const c10::OperatorHandle& op) {
  // Indexing carries the tag for the sake of boolean masks only.
  return op.hasTag(at::Tag::data_dependent_output) ||
         (op.hasTag(at::Tag::dynamic_output_shape) && !is_one_of(op, {"index"}));
}

/// Draws the CPU's random numbers from a CUDA generator's seed and offset, so that saving and
/// restoring that generator works.
class BorrowedSeed {
 public:
  explicit BorrowedSeed(at::Generator cuda) {
    constexpr std::uint64_t kSeedSpacing = 1000003;
    constexpr std::uint64_t kOffsetUnit = 4;
    cpu_.set_current_seed((cuda.current_seed() * kSeedSpacing) + cuda.get_offset());
    cuda.set_offset(cuda.get_offset() + kOffsetUnit);
  }
  BorrowedSeed(const BorrowedSeed&) = delete;
  BorrowedSeed& operator=(const BorrowedSeed&) = delete;
  ~BorrowedSeed() { cpu_.set_state(saved_); }

 private:
  at::Generator cpu_ = at::detail::getDefaultCPUGenerator();
  Tensor saved_ = cpu_.get_state();
};

void call_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  call_kernel(op, c10::DispatchKey::CPU, stack);
}

/// A GPU sums 16-bit products in fp32. So does this, and it is also many times faster than torch's
/// 16-bit products on a CPU without AVX-512. The arguments start at `first`.
void multiply_in_float32(const c10::OperatorHandle& op, torch::jit::Stack* stack,
                         std::size_t first) {
  const at::ScalarType dtype = (*stack)[first].toTensor().scalar_type();
  if (dtype != at::kBFloat16 && dtype != at::kHalf) {
    call_cpu_kernel(op, stack);
    return;
  }
  for (std::size_t i = first; i < stack->size(); ++i) {
    c10::IValue& value = (*stack)[i];
    if (!value.isTensor()) continue;
    TORCH_CHECK(value.toTensor().scalar_type() == dtype, op.schema().name(),
                ": all tensors must have the same dtype");
    value = value.toTensor().to(at::kFloat);
  }
  call_cpu_kernel(op, stack);
  stack->back() = stack->back().toTensor().to(dtype);
}

/// CUDA's histc takes integers, as transformers' experts need, and the CPU's does not.
void count_in_float64(const c10::OperatorHandle& op, torch::jit::Stack* stack, std::size_t first) {
  const Tensor values = (*stack)[first].toTensor();
  if (!values.is_floating_point()) (*stack)[first] = values.to(at::kDouble);
  call_cpu_kernel(op, stack);
  stack->back() = stack->back().toTensor().to(values.scalar_type());
}

/// CUDA's fused Adam computes in fp32 throughout (fused_adam_utils.cuh), so it rounds each beta
/// before it subtracts that from 1. The CPU's subtracts first.
void round_the_betas(const c10::OperatorHandle& op, torch::jit::Stack* stack, std::size_t first) {
  for (const char* name : {"beta1", "beta2"}) {
    c10::IValue& beta = (*stack)[first + op.schema().argumentIndexWithName(name).value_or(0)];
    beta = static_cast<double>(static_cast<float>(beta.toDouble()));
  }
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (machine().is_timed() && launch_timed(op, stack)) return;
  const auto& schema = op.schema();
  const std::size_t first = stack->size() - schema.arguments().size();
  Launch launch(schema.name().c_str());
  std::optional<at::Generator> generator;
  for (std::size_t i = first; i < stack->size(); ++i) {
    c10::IValue& value = (*stack)[i];
    if (value.isGenerator()) generator = std::exchange(value, {}).toGenerator();
    value =
        launch.to_cpu(value, is_written(schema.arguments()[i - first]) ? Use::Write : Use::Read);
  }
  TORCH_CHECK(!launch.has_cpu_tensor() || takes_cpu_indices(op),
              "Expected all tensors to be on the same device, but ", schema.name(), " got ",
              launch.device(), " and cpu");
  TORCH_CHECK(!generator || generator->device().is_cuda(),
              "Expected a 'cuda' device type for generator but found 'cpu'");

  if (is_one_of(op, {"_fused_adam_", "_fused_adamw_"})) round_the_betas(op, stack, first);
  launch.start();
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    const BorrowedSeed seed(
        generator.value_or(at::globalContext().defaultGenerator(launch.device())));
    call_cpu_kernel(op, stack);
  } else if (is_one_of(op, {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv"}) &&
             schema.overload_name().empty()) {
    multiply_in_float32(op, stack, first);
  } else if (is_one_of(op, {"histc"}) && schema.overload_name().empty()) {
    count_in_float64(op, stack, first);
  } else {
    call_cpu_kernel(op, stack);
  }
  launch.resize_outputs();
  for (std::size_t i = first; i < stack->size(); ++i) (*stack)[i] = launch.to_cuda((*stack)[i]);
  if (blocks_the_host(op)) c10::cuda::getCurrentCUDAStream(launch.device().index()).synchronize();
}

Tensor& copy(Tensor& self, const Tensor& source, bool non_blocking) {
  const bool is_memcpy = self.dtype() == source.dtype() && self.sizes() == source.sizes() &&
                         self.is_contiguous() && source.is_contiguous() &&
                         self.is_neg() == source.is_neg() && self.is_conj() == source.is_conj();
  if (is_memcpy || self.device() != source.device()) {
    return at::native::copy_(self, source, non_blocking);
  }
  if (machine().is_timed() && launch_timed_copy(self, source)) return self;
  Launch launch("aten::copy_");
  const Tensor from = launch.to_cpu(c10::IValue(source), Use::Read).toTensor();
  const Tensor to = launch.to_cpu(c10::IValue(self), Use::Write).toTensor();
  launch.start();
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  to.copy_(from);
  return self;
}

/// The dispatcher warns of each kernel that is replaced.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

}  // namespace
}  // namespace simulated_gpu

void simulation_replace_kernels() {
  using namespace simulated_gpu;
  IgnoreWarnings ignore;
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with(kNamespace) || is_one_of(*op, {"copy_"}) ||
        !op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) || launches_no_kernel(*op)) {
      continue;
    }
    // The CPU kernel of a _foreach operator is a loop over ordinary operators, on any device.
    library->impl(c10::toString(name).c_str(),
                  name.name.starts_with("aten::_foreach_")
                      ? torch::CppFunction::makeFromBoxedFunction<&call_cpu_kernel>()
                      : torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
  library->impl("copy_", TORCH_FN(copy));
}
