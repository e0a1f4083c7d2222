#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <functional>
#include <map>
#include <tuple>

#include "gpu.h"
#include "samples.h"

namespace hostadam::testing {

inline constexpr std::size_t kSmallSlot = 16384;

/// Samples whose weights and gradients are spread over `devices`, beside a host run of the same.
class Scene {
 public:
  Scene(const std::vector<std::size_t>& counts, const std::vector<int>& devices)
      : before(mixed_samples(counts)), samples(before), updates(updates_of(samples)) {
    for (std::size_t i = 0; i < samples.size(); ++i) {
      const int device = devices[i % devices.size()];
      if (device == Location::kHost) continue;
      Sample& sample = samples[i];
      const auto& weight = weights.try_emplace(i, contexts.at(device), sample.weight).first->second;
      const auto& grad = grads.try_emplace(i, contexts.at(device), sample.grad).first->second;
      Spans& spans = updates[i].spans;
      spans.weight = weight.pointer() + (sample.margin * element_bytes(spans.weight_dtype));
      spans.grad = grad.pointer() + (sample.margin * element_bytes(spans.grad_dtype));
      updates[i].location.device = device;
    }
  }

  void expect_bits_after(int steps) {
    std::vector<Sample> expected = before;
    for (int step = 0; step < steps; ++step) Engine().step(updates_of(expected));
    // Last first, since those uploads are the likeliest to be late.
    for (const auto& [i, weight] : weights) samples[i].weight = weight.read();
    for (std::size_t i = 0; i < samples.size(); ++i) {
      EXPECT_TRUE(samples[i].has_bits_of(expected[i])) << "tensor " << i;
    }
  }

  const std::vector<Sample> before;
  std::vector<Sample> samples;
  std::vector<TensorUpdate> updates;
  const std::deque<cuda::Context>& contexts = held_contexts();
  std::map<std::size_t, DeviceBuffer, std::greater<>> weights;
  std::map<std::size_t, DeviceBuffer> grads;
};

inline const std::vector<std::size_t>& mixed_counts() {
  static const std::vector<std::size_t> counts = {1,  0,  63, 2047, 2048, 2049, 30001, 5,     700,
                                                  64, 65, 9,  8,    7,    6,    4096,  12289, 3};
  return counts;
}

class PipelineTest : public ::testing::Test {
 protected:
  PipelineTest() { configure_simulation({}); }
  void TearDown() override {
    if (!is_simulated()) return;
    DRIVER(simulation_finish)();
    const SimulationCounts left = counts();
    EXPECT_EQ(left.races, races_before) << DRIVER(simulation_last_race)();
    EXPECT_EQ(std::tuple(left.pinned_bytes, left.streams, left.events), std::tuple(0, 0, 0));
    EXPECT_EQ(left.context_references, devices_);
    EXPECT_EQ(left.contexts_created, devices_);
  }

  std::int64_t races_before = is_simulated() ? counts().races : 0;

 private:
  std::int64_t devices_ = std::ssize(held_contexts());
};

class SimulatedPipeline : public PipelineTest {
 protected:
  void SetUp() override {
    if (!is_simulated()) GTEST_SKIP() << "needs the simulated GPU";
  }
};

}  // namespace hostadam::testing
