#include "hostadam/engine.h"

#include <gtest/gtest.h>
#include <oneapi/tbb/global_control.h>

#include <algorithm>
#include <cmath>

#include "samples.h"

namespace hostadam::testing {
namespace {

/// Lengths around the edges of cuts, grains and the pieces of a sum.
std::vector<Sample> edge_samples() {
  return mixed_samples({0, 1, 63, 64, 65, 16383, 16384, 16385, 0, 65535, 65537, 200001, 768, 5});
}

TEST(Engine, MatchesTheReferenceWithTheSameBitsOnAnyNumberOfThreads) {
  const tbb::global_control more_than_cores(tbb::global_control::max_allowed_parallelism, 7);
  const std::vector<Sample> before = edge_samples();
  std::vector<Sample> alone = before;
  const auto updates = updates_of(alone);
  Engine({.num_threads = 1}).step(updates, 0.25);
  for (std::size_t i = 0; i < before.size(); ++i) {
    expect_one_step(before[i], alone[i], updates[i].options, updates[i].step, 0.25);
  }

  for (const int threads : {2, 3, 7}) {
    Engine engine({.num_threads = threads});
    ASSERT_EQ(engine.num_threads(), threads);
    std::vector<Sample> shared = before;
    engine.step(updates_of(shared), 0.25);
    for (std::size_t i = 0; i < before.size(); ++i) EXPECT_TRUE(shared[i].has_bits_of(alone[i]));
  }
}

TEST(Engine, ASumOfSquaresDependsOnNeitherThreadsNorNeighbours) {
  const tbb::global_control more_than_cores(tbb::global_control::max_allowed_parallelism, 5);
  std::vector<Sample> samples = edge_samples();
  std::vector<HostGradient> gradients;
  for (Sample& sample : samples) {
    const Spans spans = sample.spans();
    gradients.push_back({.data = spans.grad, .dtype = spans.grad_dtype, .count = spans.count});
  }
  const std::vector<double> sums = Engine({.num_threads = 5}).sums_of_squares(gradients);
  Engine alone({.num_threads = 1});
  for (std::size_t i = 0; i < samples.size(); ++i) {
    EXPECT_EQ(sums[i], alone.sums_of_squares({&gradients[i], 1})[0]);
    double expected = 0;
    for (std::size_t k = 0; k < samples[i].count; ++k) {
      expected += std::pow(samples[i].grad_value(samples[i].margin + k), 2);
    }
    EXPECT_NEAR(sums[i], expected, expected * 1e-6);
  }
}

TEST(Engine, ReducedMomentsGetTheSameBitsHoweverTheyAreCut) {
  const tbb::global_control more_than_cores(tbb::global_control::max_allowed_parallelism, 5);
  for (const StateDType dtype : {StateDType::BFloat16, StateDType::Int8}) {
    const auto run = [&](const auto& step) {
      Sample sample({.weight = DType::BFloat16}, 200001, 1);
      std::ranges::fill(sample.exp_avg, 0.0F);
      std::ranges::fill(sample.exp_avg_sq, 0.0F);
      std::vector<std::int16_t> scales(2 * ((sample.count / kScaleElements) + 1));
      TensorUpdate update{.spans = sample.spans(), .options = {}, .location = {}};
      update.spans.state_dtype = dtype;
      if (dtype == StateDType::Int8) update.spans.moment_scales = scales.data();
      for (; update.step <= 3; ++update.step) step(update);
      return sample;
    };
    Engine engine({.num_threads = 5});
    const Sample whole = run([](const TensorUpdate& update) {
      Kernel().update(update.spans, Coefficients::at_step(update.options, update.step));
    });
    EXPECT_TRUE(
        run([&](const TensorUpdate& update) { engine.step({&update, 1}); }).has_bits_of(whole));
  }
}

TEST(Engine, OverlappingWeightsAreUpdatedInTheOrderGiven) {
  const auto run = [](bool together) {
    std::vector<Sample> samples(3, Sample({}, 100000, 1));
    auto updates = updates_of(samples);
    for (auto& update : updates) update.options.weight_decay = 10;
    updates[0].spans = updates[0].spans.slice(0, 60000);
    updates[0].spans.weight = samples[1].spans().slice(40000, 60000).weight;
    updates[2].spans.weight = updates[1].spans.weight;
    Engine engine;
    if (together) {
      engine.step(updates);
    } else {
      for (const auto& update : updates) engine.step({&update, 1});
    }
    return samples[1].weight;
  };
  EXPECT_EQ(run(true), run(false));
}

TEST(Engine, ABadLastTensorIsNamedBeforeAnyWrite) {
  const std::vector<Sample> before = mixed_samples({100, 100, 100});
  std::vector<Sample> samples = before;
  auto updates = updates_of(samples);
  updates.back().spans.exp_avg = nullptr;
  try {
    Engine().step(updates);
    ADD_FAILURE();
  } catch (const std::invalid_argument& error) {
    EXPECT_TRUE(std::string(error.what()).starts_with("tensor 2: ")) << error.what();
  }
  for (std::size_t i = 0; i < before.size(); ++i) EXPECT_TRUE(samples[i].has_bits_of(before[i]));
}

}  // namespace
}  // namespace hostadam::testing
