#pragma once

#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "hostadam/engine.h"

#pragma GCC visibility push(default)
namespace hostadam::libtorch {

/// What hostadam adds to LibTorch's options. It is not saved.
struct Settings {
  StateDType state_dtype = StateDType::Float32;
  /// Of the rounding noise of the reduced formats.
  std::uint64_t seed = 0;
  /// Clips the global norm within the update. A step whose norm is not finite is skipped.
  std::optional<double> max_grad_norm = std::nullopt;
  EngineConfig engine{};  // NOLINT(readability-redundant-member-init): may be left out
  /// For bf16 parameters. An fp16 parameter is refused unless it is 32.
  WeightBits weight_bits = WeightBits::Bits32;
};

/// The entries of `state()`. The arrays are on the host, under the keys of docs/checkpoints.md.
struct ParamState : torch::optim::OptimizerCloneableParamState<ParamState> {
  void serialize(torch::serialize::InputArchive& archive) override;
  void serialize(torch::serialize::OutputArchive& archive) const override;

  std::int64_t step = 0;
  std::map<std::string, at::Tensor, std::less<>> arrays;
};

/// LibTorch's optimizer for `TorchOptions`, with its state in host RAM. Parameters may be fp32,
/// bf16 or fp16, on the CPU or on CUDA devices, and by default all train at fp32 precision.
template <class TorchOptions>
class BasicAdam : public torch::optim::Optimizer {
 public:
  explicit BasicAdam(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                     TorchOptions defaults = {}, const Settings& settings = {});
  explicit BasicAdam(std::vector<at::Tensor> params, TorchOptions defaults = {},
                     const Settings& settings = {});

  /// Bad input throws before anything changes. After PartialStep, step() and save() throw until
  /// load().
  at::Tensor step(LossClosure closure = nullptr) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  /// Also reads the archives of LibTorch's own class. An error changes nothing.
  void load(torch::serialize::InputArchive& archive) override;

  /// The last step's norm before clipping, if there is a `max_grad_norm`.
  [[nodiscard]] std::optional<double> grad_norm() const { return grad_norm_; }
  [[nodiscard]] std::int64_t skipped_steps() const { return skipped_steps_; }

 private:
  void check_intact() const;

  Settings settings_;
  std::unique_ptr<Engine> engine_;
  std::optional<double> grad_norm_;
  std::int64_t skipped_steps_ = 0;
  std::string failure_;
};

extern template class BasicAdam<torch::optim::AdamOptions>;
extern template class BasicAdam<torch::optim::AdamWOptions>;
using Adam = BasicAdam<torch::optim::AdamOptions>;
using AdamW = BasicAdam<torch::optim::AdamWOptions>;

}  // namespace hostadam::libtorch
#pragma GCC visibility pop
