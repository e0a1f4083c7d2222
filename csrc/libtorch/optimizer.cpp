#include <ATen/MemoryOverlap.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cmath>
#include <set>
#include <type_traits>
#include <utility>

#include "hostadam/errors.h"
#include "libtorch/state.h"

namespace hostadam::libtorch {
namespace {

using torch::optim::OptimizerParamGroup;

template <class TorchOptions>
const TorchOptions& options_of(const OptimizerParamGroup& group) {
  const auto* options = dynamic_cast<const TorchOptions*>(&group.options());
  TORCH_CHECK(options != nullptr, "hostadam: a parameter group has another optimizer's options");
  return *options;
}

template <class TorchOptions>
Options kernel_options(const TorchOptions& options, std::uint64_t seed) {
  const Options result{
      .lr = options.lr(),
      .beta1 = std::get<0>(options.betas()),
      .beta2 = std::get<1>(options.betas()),
      .eps = options.eps(),
      .weight_decay = options.weight_decay(),
      .decoupled_weight_decay = std::is_same_v<TorchOptions, torch::optim::AdamWOptions>,
      .seed = seed};
  try {
    result.validate();
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK(false, "hostadam: ", error.what());
  }
  return result;
}

Precision precision_of(const Settings& settings) {
  return {settings.state_dtype, settings.weight_bits};
}

std::string name_of(std::size_t group, std::size_t position) {
  return c10::str("parameter ", position, " of group ", group);
}

/// The parameter itself, or a contiguous copy of it.
at::Tensor dense(const at::Tensor& param) {
  return param.is_non_overlapping_and_dense() ? param : param.clone();
}

/// One parameter's part in a step.
struct Item {
  Item(const at::Tensor& parameter, std::size_t group_index, std::size_t index)
      : param(parameter), grad(parameter.grad()), group(group_index), position(index) {
    for (const at::Tensor* tensor : {&param, &grad}) {
      TORCH_CHECK(tensor->layout() == at::kStrided && !tensor->is_nested() && dtype_of(*tensor) &&
                      (tensor->is_cpu() || tensor->is_cuda()) &&
                      (tensor->numel() == 0 || tensor->storage().data() != nullptr),
                  "hostadam cannot update ", name_of(group, position), ": ",
                  tensor == &grad ? "its gradient" : "it", " is a ", tensor->toString(),
                  "; supported are dense fp32, bf16 and fp16 tensors on the CPU or CUDA");
    }
    TORCH_CHECK(grad.sizes() == param.sizes() && grad.device() == param.device(),
                "hostadam cannot update ", name_of(group, position), ": it has shape ",
                param.sizes(), " on ", param.device(), ", and its gradient ", grad.sizes(), " on ",
                grad.device());
    weight = dense(param);
    if (!weight.is_same(param)) at::assert_no_internal_overlap(param);
    if (grad.strides() != weight.strides() || grad.is_neg()) {
      grad = at::empty_strided(weight.sizes(), weight.strides(), grad.options()).copy_(grad);
    }
    update.spans = {.count = static_cast<std::size_t>(weight.numel()),
                    .weight = weight.data_ptr(),
                    .weight_dtype = dtype_of(weight).value_or(DType::Float32),
                    .grad = grad.const_data_ptr(),
                    .grad_dtype = dtype_of(grad).value_or(DType::Float32)};
    update.location.device = param.is_cuda() ? param.device().index() : Location::kHost;
  }

  at::Tensor param;
  at::Tensor weight;
  at::Tensor grad;
  std::size_t group;
  std::size_t position;
  bool amsgrad = false;
  ParamState* state = nullptr;
  TensorUpdate update;
};

double global_norm(const std::vector<Item>& items, Engine& engine) {
  std::vector<HostGradient> on_host;
  std::map<int, std::vector<at::Tensor>> on_devices;
  for (const Item& item : items) {
    const Spans& spans = item.update.spans;
    if (item.grad.is_cuda()) {
      on_devices[item.update.location.device].push_back(item.grad);
    } else {
      on_host.push_back({.data = spans.grad, .dtype = spans.grad_dtype, .count = spans.count});
    }
  }
  double total = 0;
  for (const double sum : engine.sums_of_squares(on_host)) total += sum;
  for (const auto& [device, grads] : on_devices) {
    total += at::stack(at::_foreach_norm(grads, 2, at::kDouble)).square().sum().item<double>();
  }
  return std::sqrt(total);
}

/// Waiting here, where the step would wait anyway, needs none of LibTorch's CUDA headers.
void wait_for_current_streams(const std::vector<Item>& items) {
  std::set<c10::DeviceIndex> devices;
  for (const Item& item : items) {
    if (!item.param.is_cuda() || !devices.insert(item.param.device().index()).second) continue;
    const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
    cuda.synchronizeStream(cuda.getStream(item.param.device()));
  }
}

}  // namespace

template <class TorchOptions>
BasicAdam<TorchOptions>::BasicAdam(const std::vector<OptimizerParamGroup>& groups,
                                   TorchOptions defaults, const Settings& settings)
    : Optimizer(groups, std::make_unique<TorchOptions>(defaults)),
      settings_(settings),
      engine_(std::make_unique<Engine>(settings.engine)) {
  TORCH_CHECK(defaults.lr() >= 0, "Invalid learning rate: ", defaults.lr());
  TORCH_CHECK(defaults.weight_decay() >= 0,
              "Invalid weight_decay value: ", defaults.weight_decay());
  TORCH_CHECK(settings.max_grad_norm.value_or(1) > 0, "hostadam: max_grad_norm must be positive");
  for (const auto& group : param_groups_) kernel_options(options_of<TorchOptions>(group), 0);
}

template <class TorchOptions>
BasicAdam<TorchOptions>::BasicAdam(std::vector<at::Tensor> params, TorchOptions defaults,
                                   const Settings& settings)
    : BasicAdam({OptimizerParamGroup(std::move(params))}, std::move(defaults), settings) {}

template <class TorchOptions>
at::Tensor BasicAdam<TorchOptions>::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const at::AutoGradMode with_grad(true);
    loss = closure();
  }
  check_intact();
  const torch::NoGradGuard no_grad;

  std::vector<Item> items;
  items.reserve(state_.size());
  ska::flat_hash_set<const void*> seen;
  for (std::size_t g = 0; g < param_groups_.size(); ++g) {
    const auto& options = options_of<TorchOptions>(param_groups_[g]);
    const Options kernel = kernel_options(options, settings_.seed);
    const std::vector<at::Tensor>& params = param_groups_[g].params();
    for (std::size_t i = 0; i < params.size(); ++i) {
      if (!params[i].grad().defined() || !seen.insert(params[i].unsafeGetTensorImpl()).second) {
        continue;
      }
      Item& item = items.emplace_back(params[i], g, i);
      item.update.options = kernel;
      item.update.spans.state_dtype = settings_.state_dtype;
      item.update.spans.weight_bits = settings_.weight_bits;
      item.amsgrad = options.amsgrad();
    }
  }

  double multiplier = 1;
  if (const auto limit = settings_.max_grad_norm) {
    const double norm = grad_norm_.emplace(global_norm(items, *engine_));
    if (!std::isfinite(norm)) {
      ++skipped_steps_;
      TORCH_WARN("hostadam: skipped a step because the gradient norm is ", norm);
      return loss;
    }
    multiplier = std::min(*limit / (norm + 1e-6), 1.0);
  }

  const auto bind = [](Item& item) {
    return item.state != nullptr &&
           bind_state(item.update.spans, *item.state, item.weight, item.amsgrad);
  };
  std::vector<Item*> unfit;
  std::vector<Wanted> wanted;
  for (Item& item : items) {
    if (const auto found = state_.find(item.param.unsafeGetTensorImpl()); found != state_.end()) {
      item.state = dynamic_cast<ParamState*>(found->second.get());
      TORCH_CHECK(item.state != nullptr, "hostadam: ", name_of(item.group, item.position),
                  " has another optimizer's state");
    }
    if (bind(item)) continue;
    unfit.push_back(&item);
    wanted.push_back({item.weight, item.state, item.amsgrad, name_of(item.group, item.position)});
  }
  auto made = make_states(wanted, precision_of(settings_), *engine_, settings_.engine.numa_node);
  for (std::size_t i = 0; i < made.size(); ++i) {
    auto state = std::make_unique<ParamState>(std::move(made[i]));
    unfit[i]->state = state.get();
    state_[unfit[i]->param.unsafeGetTensorImpl()] = std::move(state);
    TORCH_INTERNAL_ASSERT(bind(*unfit[i]));
  }

  std::vector<TensorUpdate> updates;
  updates.reserve(items.size());
  for (Item& item : items) {
    item.update.step = item.state->step + 1;
    updates.push_back(item.update);
  }
  wait_for_current_streams(items);
  try {
    engine_->step(updates, multiplier);
  } catch (const PartialStep& error) {
    failure_ = error.what();
    throw;
  }
  for (const Item& item : items) {
    ++item.state->step;
    if (!item.weight.is_same(item.param)) item.param.copy_(item.weight);
    if (!item.param.is_inference()) item.param.unsafeGetTensorImpl()->bump_version();
  }
  for (const std::string& warning : engine_->take_warnings()) TORCH_WARN("hostadam: ", warning);
  return loss;
}

template <class TorchOptions>
void BasicAdam<TorchOptions>::save(torch::serialize::OutputArchive& archive) const {
  check_intact();
  const std::int64_t version = settings_.weight_bits == WeightBits::Bits24 ? kFormatVersion : 1;
  archive.write("hostadam_format", c10::IValue(version));
  torch::optim::serialize<ParamState, TorchOptions>(archive, *this);
}

template <class TorchOptions>
void BasicAdam<TorchOptions>::load(torch::serialize::InputArchive& archive) {
  c10::IValue version(kFormatVersion);
  archive.try_read("hostadam_format", version);
  TORCH_CHECK(version.isInt() && version.toInt() >= 1 && version.toInt() <= kFormatVersion,
              "the checkpoint has format ", version, ", but this hostadam reads formats up to ",
              kFormatVersion, "; upgrade hostadam");

  // LibTorch's loader writes as it reads, so it gets a twin to write to.
  BasicAdam twin(param_groups_, {}, settings_);
  torch::optim::serialize<ParamState, TorchOptions>(archive, twin);
  std::vector<Wanted> wanted;
  std::vector<void*> keys;
  for (std::size_t g = 0; g < param_groups_.size(); ++g) {
    kernel_options(options_of<TorchOptions>(twin.param_groups_[g]), 0);
    const std::vector<at::Tensor>& params = param_groups_[g].params();
    for (std::size_t i = 0; i < params.size(); ++i) {
      const auto found = twin.state_.find(params[i].unsafeGetTensorImpl());
      if (found == twin.state_.end() || !found->second) continue;
      keys.push_back(found->first);
      wanted.push_back({dense(params[i].detach()), static_cast<ParamState*>(found->second.get()),
                        false, name_of(g, i)});
    }
  }
  auto made = make_states(wanted, precision_of(settings_), *engine_, settings_.engine.numa_node);
  for (std::size_t i = 0; i < keys.size(); ++i) {
    twin.state_[keys[i]] = std::make_unique<ParamState>(std::move(made[i]));
  }

  state_.swap(twin.state_);
  for (std::size_t g = 0; g < param_groups_.size(); ++g) {
    static_cast<TorchOptions&>(param_groups_[g].options()) =
        options_of<TorchOptions>(twin.param_groups_[g]);
  }
  failure_.clear();
}

template <class TorchOptions>
void BasicAdam<TorchOptions>::check_intact() const {
  TORCH_CHECK(failure_.empty(), "hostadam: weights and state no longer match, because ", failure_,
              "; load a checkpoint of both to continue");
}

template class BasicAdam<torch::optim::AdamOptions>;
template class BasicAdam<torch::optim::AdamWOptions>;

}  // namespace hostadam::libtorch
