#include "hostadam/libtorch.h"

#include <c10/cuda/CUDAGuard.h>
#include <gtest/gtest.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/serialize.h>
#include <torch/utils.h>

#include <cmath>
#include <sstream>

#include "../simulated_gpu/control.h"
#include "../simulated_gpu/torch/kernels.h"
#include "hostadam/errors.h"

namespace hostadam::testing {
namespace {

namespace optim = torch::optim;
using at::Tensor;
using libtorch::ParamState;

template <class State = ParamState>
State& state_of(optim::Optimizer& optimizer, const Tensor& param) {
  return dynamic_cast<State&>(*optimizer.state().at(param.unsafeGetTensorImpl()));
}

Tensor precise(const Tensor& param, const ParamState& state) {
  if (state.arrays.contains("master")) return state.arrays.at("master");
  Tensor wide = param.detach().to(at::kFloat).contiguous();
  if (state.arrays.contains("remainder_int8")) {
    return (wide.view(at::kInt) + 256 * state.arrays.at("remainder_int8").to(at::kInt))
        .view(at::kFloat);
  }
  if (!state.arrays.contains("remainder")) return wide;
  return (wide.view(at::kInt) + state.arrays.at("remainder").to(at::kInt)).view(at::kFloat);
}

/// Dense, transposed, with gaps, a scalar and empty.
std::vector<Tensor> awkward_params(at::ScalarType dtype) {
  torch::manual_seed(0);
  const auto random = [&](at::IntArrayRef shape) { return at::randn(shape).to(dtype); };
  return {random({70001}), random({33, 131}).t(), random({9, 12}).slice(1, 0, 12, 2), random({}),
          random({0})};
}

void give_grads(const std::vector<Tensor>& params, int seed) {
  torch::manual_seed(seed);
  for (const Tensor& param : params) {
    param.mutable_grad() = at::randn(param.sizes()).to(at::kBFloat16).to(param.scalar_type());
  }
}

void train(optim::Optimizer& optimizer, const std::vector<Tensor>& params, int first, int last) {
  for (int step = first; step < last; ++step) {
    give_grads(params, step);
    optimizer.step();
  }
}

std::string saved(const optim::Optimizer& optimizer) {
  std::stringstream stream;
  torch::save(optimizer, stream);
  return stream.str();
}

void load(optim::Optimizer& optimizer, const std::string& bytes) {
  torch::load(optimizer, bytes.data(), bytes.size());
}

std::vector<Tensor> widened(const std::vector<Tensor>& params) {
  std::vector<Tensor> copies;
  copies.reserve(params.size());
  for (const Tensor& param : params) copies.push_back(param.to(at::kFloat, false, true));
  return copies;
}

void expect_equal(const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
  for (std::size_t i = 0; i < a.size(); ++i) EXPECT_TRUE(at::equal(a[i], b[i])) << i;
}

template <class TorchState>
void expect_follows(optim::Optimizer& ours, const std::vector<Tensor>& params,
                    optim::Optimizer& theirs, const std::vector<Tensor>& copies) {
  for (std::size_t i = 0; i < params.size(); ++i) {
    SCOPED_TRACE(i);
    const ParamState& state = state_of(ours, params[i]);
    const auto& reference = state_of<TorchState>(theirs, copies[i]);
    EXPECT_EQ(state.step, reference.step());
    // Eight fp32 roundings a step, of terms of about 4.
    const double error = 8 * 0x1p-24 * static_cast<double>(state.step);
    EXPECT_TRUE(at::allclose(precise(params[i], state), copies[i], error, 4 * error));
    EXPECT_TRUE(at::allclose(params[i].to(at::kFloat), copies[i], 0x1p-8, 4 * error));
    EXPECT_TRUE(at::allclose(state.arrays.at("exp_avg"), reference.exp_avg(), error, 4 * error));
    EXPECT_TRUE(at::allclose(state.arrays.at("exp_avg_sq"), reference.exp_avg_sq(), error, 1e-8));
    if (!reference.max_exp_avg_sq().defined()) continue;
    EXPECT_TRUE(
        at::allclose(state.arrays.at("max_exp_avg_sq"), reference.max_exp_avg_sq(), error, 1e-8));
  }
}

template <class Ours, class Theirs, class TorchOptions, class TorchState>
void compare_with_libtorch() {
  for (const auto dtype : {at::kFloat, at::kBFloat16, at::kHalf}) {
    const auto params = awkward_params(dtype);
    const auto copies = widened(params);
    const auto groups = [](const std::vector<Tensor>& all) {
      const auto other = TorchOptions(0.03).amsgrad(true).betas({0.5, 0.6}).weight_decay(0.2);
      return std::vector<optim::OptimizerParamGroup>{
          std::vector{all[0], all[1]},
          {{all[2], all[3], all[4]}, std::make_unique<TorchOptions>(other)}};
    };
    Ours ours(groups(params), TorchOptions(0.01).weight_decay(0.1));
    Theirs theirs(groups(copies), TorchOptions(0.01).weight_decay(0.1));
    optim::StepLR our_schedule(ours, 2, 0.5);
    optim::StepLR their_schedule(theirs, 2, 0.5);
    for (int step = 0; step < 8; ++step) {
      give_grads(params, step);
      for (std::size_t i = 0; i < params.size(); ++i) {
        if (i == 1 && step % 3 == 1) params[i].mutable_grad().reset();
        const Tensor& grad = params[i].grad();
        copies[i].mutable_grad() = grad.defined() ? grad.to(at::kFloat, false, true) : grad;
      }
      ours.step();
      theirs.step();
      our_schedule.step();
      their_schedule.step();
    }
    expect_follows<TorchState>(ours, params, theirs, copies);
  }
}

TEST(Libtorch, AdamFollowsLibtorchs) {
  compare_with_libtorch<libtorch::Adam, optim::Adam, optim::AdamOptions, optim::AdamParamState>();
}

TEST(Libtorch, AdamWFollowsLibtorchs) {
  compare_with_libtorch<libtorch::AdamW, optim::AdamW, optim::AdamWOptions,
                        optim::AdamWParamState>();
}

TEST(Libtorch, ClipsAndSkipsANonFiniteNorm) {
  const auto params = awkward_params(at::kFloat);
  const auto copies = widened(params);
  libtorch::AdamW ours(params, {}, {.max_grad_norm = 0.5});
  optim::AdamW theirs(copies);
  give_grads(params, 0);
  params[2].grad()[0][0] = NAN;
  ours.step();
  EXPECT_EQ(ours.skipped_steps(), 1);

  train(ours, params, 1, 2);
  give_grads(copies, 1);
  double squares = 0;
  for (const Tensor& copy : copies)
    squares += copy.grad().to(at::kDouble).square().sum().item<double>();
  for (const Tensor& copy : copies) copy.grad().mul_(0.5 / std::sqrt(squares));
  theirs.step();
  EXPECT_NEAR(ours.grad_norm().value_or(0), std::sqrt(squares), 1e-9);
  expect_follows<optim::AdamWParamState>(ours, params, theirs, copies);
}

TEST(Libtorch, ResumesToTheSameBitsAndConvertsBetweenFormats) {
  const std::vector formats{StateDType::Float32, StateDType::BFloat16, StateDType::Int8};
  for (const StateDType format : formats) {
    const auto whole = awkward_params(at::kBFloat16);
    libtorch::AdamW first(whole, optim::AdamWOptions(0.01).amsgrad(true), {.state_dtype = format});
    train(first, whole, 0, 3);
    const std::string checkpoint = saved(first);
    const auto halfway = widened(whole);
    train(first, whole, 3, 6);

    for (const StateDType other : formats) {
      const auto resumed = awkward_params(at::kBFloat16);
      for (std::size_t i = 0; i < resumed.size(); ++i) resumed[i].copy_(halfway[i]);
      libtorch::AdamW second(resumed, {}, {.state_dtype = other});
      load(second, checkpoint);
      train(second, resumed, 3, 6);
      if (other == format) expect_equal(resumed, whole);
      for (std::size_t i = 0; i < whole.size(); ++i) {
        EXPECT_TRUE(at::allclose(precise(resumed[i], state_of(second, resumed[i])),
                                 precise(whole[i], state_of(first, whole[i])), 0, 0.005));
      }
    }
  }
}

TEST(Libtorch, ShortWeightsResumeToTheSameBitsAndConvertToEveryWidth) {
  const std::vector widths{WeightBits::Bits32, WeightBits::Bits24, WeightBits::Bits16};
  const auto last_place = [](WeightBits bits) {
    return std::ldexp(1.0, 9 - static_cast<int>(bits));
  };
  for (const WeightBits width : widths) {
    for (const WeightBits other : widths) {
      const auto whole = awkward_params(at::kBFloat16);
      const auto copies = widened(whole);
      libtorch::AdamW first(whole, 0.01, {.weight_bits = width});
      optim::AdamW theirs(copies, 0.01);
      train(first, whole, 0, 1);
      train(theirs, copies, 0, 1);
      const Tensor stepped = precise(whole[0], state_of(first, whole[0]));
      EXPECT_TRUE(at::allclose(stepped, copies[0], last_place(width), 1e-6));

      const std::string checkpoint = saved(first);
      torch::serialize::InputArchive archive;
      archive.load_from(checkpoint.data(), checkpoint.size());
      c10::IValue version;
      archive.read("hostadam_format", version);
      EXPECT_EQ(version.toInt(), width == WeightBits::Bits24 ? 2 : 1);

      const auto resumed = awkward_params(at::kBFloat16);
      for (std::size_t i = 0; i < resumed.size(); ++i) resumed[i].copy_(whole[i]);
      libtorch::AdamW second(resumed, {}, {.weight_bits = other});
      load(second, checkpoint);
      EXPECT_TRUE(at::allclose(precise(resumed[0], state_of(second, resumed[0])), stepped,
                               other < width ? last_place(other) : 0, 0));
      train(first, whole, 1, 3);
      train(second, resumed, 1, 3);
      if (other == width) expect_equal(resumed, whole);
    }
  }
}

TEST(Libtorch, ExchangesCheckpointsWithLibtorchsOwnClass) {
  const auto copies = awkward_params(at::kFloat);
  optim::AdamW theirs(copies, 0.02);
  train(theirs, copies, 0, 3);
  const auto params = widened(copies);
  libtorch::AdamW ours(params);
  load(ours, saved(theirs));
  train(ours, params, 3, 5);
  train(theirs, copies, 3, 5);
  expect_follows<optim::AdamWParamState>(ours, params, theirs, copies);
  load(theirs, saved(ours));
  train(ours, params, 5, 6);
  train(theirs, copies, 5, 6);
  expect_follows<optim::AdamWParamState>(ours, params, theirs, copies);
}

TEST(Libtorch, OnlyALargeWeightHasInt8Moments) {
  const std::vector params{at::randn({4095}), at::randn({64, 64})};
  const auto copies = widened(params);
  libtorch::AdamW ours(params, 0.01, {.state_dtype = StateDType::Int8});
  optim::AdamW theirs(copies, 0.01);
  train(ours, params, 0, 3);
  train(theirs, copies, 0, 3);
  EXPECT_TRUE(at::allclose(params[0], copies[0], 1e-5, 1e-6));
  EXPECT_EQ(state_of(ours, params[0]).arrays.at("exp_avg").scalar_type(), at::kFloat);
  EXPECT_TRUE(state_of(ours, params[1]).arrays.contains("exp_avg_int8"));
}

TEST(Libtorch, OpensAnArchiveOfFormat1) {
  const auto run = [](const auto& start) {
    const Tensor param = at::linspace(-1, 1, 40).to(at::kBFloat16);
    param.mutable_grad() = param.flip(0);
    libtorch::AdamW optimizer({param}, 0.1, {.state_dtype = StateDType::Int8});
    start(optimizer);
    return state_of(optimizer, param);
  };
  const ParamState stepped = run([](auto& optimizer) { optimizer.step(); });
  const ParamState loaded =
      run([](auto& optimizer) { torch::load(optimizer, FIXTURES "/format_1_libtorch.pt"); });
  EXPECT_EQ(loaded.step, 1);
  EXPECT_EQ(loaded.arrays.size(), 3U);
  // The first release rounded the moments of so small a weight too, to three fraction bits.
  for (const char* moment : {"exp_avg", "exp_avg_sq"}) {
    EXPECT_TRUE(at::allclose(loaded.arrays.at(moment), stepped.arrays.at(moment), 0.125, 0));
  }
  // It also had no fused multiply-add. A remainder counts roundings of the new weight, which is
  // up to four times as fine as the terms that were added.
  const Tensor apart = loaded.arrays.at("remainder") - stepped.arrays.at("remainder");
  EXPECT_LE(apart.abs().max().item<int>(), 4 * 2);
}

template <class Action>
void expect_error(const char* part, const Action& action) {
  try {
    action();
    ADD_FAILURE() << "no error about " << part;
  } catch (const std::exception& error) {
    EXPECT_NE(std::string(error.what()).find(part), std::string::npos) << error.what();
  }
}

TEST(Libtorch, BadInputIsNamedAndChangesNothing) {
  const std::vector params{at::ones({4}), at::ones({3})};
  expect_error("betas[1]", [&] { libtorch::AdamW(params, optim::AdamWOptions().betas({0, 1})); });
  const std::vector halves{at::ones({3}, at::kHalf)};
  libtorch::AdamW too_short(halves, 0.1, {.weight_bits = WeightBits::Bits24});
  expect_error("weight_bits must be 32", [&] { train(too_short, halves, 0, 1); });
  libtorch::AdamW ours(params, 0.1);
  train(ours, params, 0, 1);
  const auto before = widened(params);
  for (const Tensor& bad : {at::ones({3}).to_sparse(), at::ones({3}, at::kDouble), at::ones({2})}) {
    params[1].mutable_grad() = bad;
    expect_error("parameter 1 of group 0", [&] { ours.step(); });
  }

  const std::vector others{at::ones({4}), at::ones({5})};
  libtorch::AdamW other(others, 0.7);
  train(other, others, 0, 2);
  const std::string checkpoint = saved(other);
  expect_error("parameter 1 of group 0 has shape [5], not [3]", [&] { load(ours, checkpoint); });
  expect_error("zip", [&] { load(ours, checkpoint.substr(0, checkpoint.size() / 2)); });
  expect_equal(params, before);
  EXPECT_EQ(state_of(ours, params[0]).step, 1);
  EXPECT_EQ(ours.param_groups()[0].options().get_lr(), 0.1);
}

TEST(Libtorch, CudaTensorsAreClippedAndUpdatedAfterTheirStream) {
  simulation_replace_kernels();
  const Tensor twin = at::randn({400000}).to(at::kBFloat16);
  const Tensor param = twin.cuda();
  twin.mutable_grad() = at::randn_like(twin).pin_memory();
  const libtorch::Settings clipping{.max_grad_norm = 1.0};
  libtorch::AdamW on_host({twin}, 0.1, clipping);
  libtorch::AdamW on_device({param}, 0.1, clipping);
  libtorch::AdamW unclipped_on_host({twin}, 0.1);
  libtorch::AdamW unclipped({param}, 0.1);

  const c10::cuda::CUDAStreamGuard side(c10::cuda::getStreamFromPool());
  for (optim::Optimizer* optimizer : {&on_device, &unclipped}) {
    param.mutable_grad() = at::ones_like(param);
    param.mutable_grad().copy_(twin.grad(), /*non_blocking=*/true);
    optimizer->step();
  }
  on_host.step();
  unclipped_on_host.step();
  EXPECT_TRUE(at::equal(param.cpu(), twin));
  EXPECT_TRUE(at::equal(state_of(on_device, param).arrays.at("exp_avg"),
                        state_of(on_host, twin).arrays.at("exp_avg")));
  SimulationCounts counts{};
  simulation_counts(&counts);
  EXPECT_EQ(counts.races, 0) << simulation_last_race();

  simulation_fail("cuMemcpyHtoDAsync_v2", 2, CUDA_ERROR_ILLEGAL_ADDRESS);
  EXPECT_THROW(on_device.step(), PartialStep);
  expect_error("load a checkpoint", [&] { on_device.step(); });
  expect_error("load a checkpoint", [&] { saved(on_device); });
}

}  // namespace
}  // namespace hostadam::testing
