#include <thread>

#include "hostadam/errors.h"
#include "scene.h"

namespace hostadam::testing {
namespace {

constexpr SimulationConfig kLateCopies{.download_jitter_us = 200, .upload_jitter_us = 400};

std::vector<int> everywhere() { return {0, Location::kHost, std::min(device_count() - 1, 1)}; }

/// An fp32 array on the host for each tensor of a scene.
struct Lot {
  explicit Lot(const Scene& scene) : updates(scene.updates), sums(updates.size(), -1) {
    for (const TensorUpdate& update : updates) arrays.emplace_back(update.spans.count + 1);
  }

  std::vector<TensorUpdate> with(Action action, bool accumulate = false) {
    for (std::size_t i = 0; i < updates.size(); ++i) {
      updates[i].action = action;
      updates[i].offloaded = {
          .data = arrays[i].data(), .accumulate = accumulate, .sum_of_squares = &sums[i]};
    }
    return updates;
  }

  std::vector<TensorUpdate> updates;
  std::vector<std::vector<float>> arrays;
  std::vector<double> sums;
};

/// As a backward pass does.
Ticket submit_singly(Engine& engine, const std::vector<TensorUpdate>& updates) {
  Ticket last = 0;
  for (const TensorUpdate& update : updates) last = engine.submit({&update, 1});
  return last;
}

TEST_F(PipelineTest, TheSumOfSquaresDoesNotDependOnThreadsDevicesOrNeighbours) {
  const auto sums = [](const EngineConfig& config, int device, bool singly) {
    const Scene scene({3, 70001, 5, 4000, 300007, 4097}, {device});
    Lot lot(scene);
    Engine engine(config);
    for (const bool accumulate : {false, true}) {
      const auto updates = lot.with(Action::Offload, accumulate);
      engine.wait(singly ? submit_singly(engine, updates) : engine.submit(updates));
    }
    return lot.sums;
  };
  const auto expected = sums({.num_threads = 1}, Location::kHost, true);
  EXPECT_EQ(sums({}, Location::kHost, false), expected);
  EXPECT_EQ(sums({}, 0, false), expected);
  EXPECT_EQ(sums({.background_threads = 1}, 0, true), expected);
}

TEST_F(PipelineTest, OffloadedGradientsAddUpAndGiveThePlainStepsBits) {
  Scene scene(mixed_counts(), everywhere());
  Lot lot(scene);
  configure_simulation(kLateCopies);
  Engine engine({.slot_bytes = kSmallSlot});
  for (int step = 0; step < 2; ++step) {
    submit_singly(engine, lot.with(Action::Offload));
    submit_singly(engine, lot.with(Action::Offload, true));
    engine.submit(lot.with(Action::Update), 0.5);
  }
  engine.wait(6 * lot.updates.size());
  scene.expect_bits_after(2);
  for (std::size_t i = 0; i < lot.sums.size(); ++i) {
    const Sample& sample = scene.before[i];
    double expected = 0;
    for (std::size_t k = 0; k < sample.count; ++k) {
      expected += 4 * sample.grad_value(k + sample.margin) * sample.grad_value(k + sample.margin);
    }
    EXPECT_NEAR(lot.sums[i], expected, expected * 1e-11) << i;
  }
}

TEST_F(PipelineTest, EachTicketVouchesForItsTensorToAnyThread) {
  Scene scene(mixed_counts(), {0});
  std::vector<Sample> expected = scene.before;
  Engine().step(updates_of(expected));
  configure_simulation({.upload_jitter_us = 3000});
  Engine engine({.slot_bytes = kSmallSlot});
  engine.submit(scene.updates);
  const auto read_each = [&] {
    for (std::size_t i = 0; i < expected.size(); ++i) {
      engine.wait(i + 1);
      EXPECT_EQ(scene.weights.at(i).read(), expected[i].weight) << i;
    }
  };
  const std::jthread other(read_each);
  read_each();
}

TEST_F(PipelineTest, APlainStepAndTheDestructorFinishWhatWasSubmitted) {
  Scene scene(mixed_counts(), everywhere());
  configure_simulation(kLateCopies);
  {
    Engine engine({.slot_bytes = kSmallSlot});
    engine.submit(scene.updates);
    engine.step(scene.updates);
    engine.submit(scene.updates);
    engine.submit(scene.updates);
    EXPECT_THROW(engine.wait(1000), std::invalid_argument);
  }
  scene.expect_bits_after(4);
}

TEST_F(SimulatedPipeline, AnOffloadedStepMovesEachByteOnce) {
  Scene scene({5000}, {0});
  Lot lot(scene);
  Engine engine;
  configure_simulation({});
  engine.submit(lot.with(Action::Offload));
  engine.wait(engine.submit(lot.with(Action::Update)));
  EXPECT_EQ(counts().downloaded_bytes, 5000 * (4 + element_bytes(scene.before[0].format.grad)));
  EXPECT_EQ(counts().uploaded_bytes, 5000 * 4);
}

TEST_F(SimulatedPipeline, AFailureOfAnyCallInTheBackgroundIsThrownOnce) {
  int thrown = 0;
  for (std::int64_t nth = 1;; ++nth) {
    SCOPED_TRACE(nth);
    Scene scene({400, 3, 50}, {0, 0, Location::kHost});
    Lot lot(scene);
    Engine engine({.slot_bytes = 1024});
    configure_simulation({});
    DRIVER(simulation_fail)(nullptr, nth, CUDA_ERROR_ILLEGAL_ADDRESS);
    Ticket last = 0;
    try {
      last = engine.submit(lot.with(Action::Offload));
      engine.wait(last);
      last = engine.submit(lot.with(Action::Update));
      engine.wait(last);
      const bool reached = counts().calls >= nth;
      configure_simulation({});
      scene.expect_bits_after(1);
      if (!reached) break;
    } catch (const CudaError&) {
      scene.expect_bits_after(0);
    } catch (const PartialStep&) {
      ++thrown;
      EXPECT_EQ(engine.finished(), last);
      EXPECT_EQ(counts().queued_operations, 0);
      engine.wait(engine.submit(lot.with(Action::Offload)));
    }
  }
  EXPECT_GT(thrown, 40);
}

}  // namespace
}  // namespace hostadam::testing
