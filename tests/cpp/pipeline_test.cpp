#include "hostadam/errors.h"
#include "memory/slab.h"
#include "scene.h"

namespace hostadam::testing {
namespace {

TEST_F(PipelineTest, GivesTheHostsBitsWhicheverCopiesAreLate) {
  for (const SimulationConfig& config :
       {SimulationConfig{}, SimulationConfig{.download_jitter_us = 500},
        SimulationConfig{.upload_jitter_us = 900},
        SimulationConfig{
            .download_jitter_us = 200, .upload_jitter_us = 200, .refuse_batches = 1}}) {
    for (const int threads : {1, 0}) {
      Scene scene(mixed_counts(), {0});
      configure_simulation(config);
      Engine engine({.num_threads = threads, .slot_bytes = kSmallSlot});
      engine.step(scene.updates);
      engine.step(scene.updates);
      configure_simulation({});
      scene.expect_bits_after(2);
    }
  }
}

TEST_F(PipelineTest, EveryWeightIsInPlaceOnReturn) {
  Scene scene({100, 100}, {0});
  Engine engine;
  configure_simulation({.upload_jitter_us = 100000});
  engine.step(scene.updates);
  configure_simulation({});
  scene.expect_bits_after(1);
}

TEST_F(PipelineTest, LargeTensorsOfMixedWidthsPassThroughTheDefaultRing) {
  Scene scene({300001, 17, 700000, 131072}, {0});
  Engine().step(scene.updates);
  scene.expect_bits_after(1);
}

TEST_F(PipelineTest, SeveralDevicesAndTheHostShareOneStep) {
  Scene scene(mixed_counts(), {0, Location::kHost, std::min(device_count() - 1, 1)});
  configure_simulation({.download_jitter_us = 100, .upload_jitter_us = 900});
  Engine engine({.slot_bytes = kSmallSlot});
  engine.step(scene.updates);
  scene.expect_bits_after(1);
}

TEST_F(PipelineTest, WaitsForGradientsStillQueuedOnTheCallersStream) {
  for (const bool use_default_stream : {true, false}) {
    Scene scene({5000}, {0});
    Engine engine;
    const cuda::Context& context = scene.contexts[0];
    const cuda::Stream side(context);
    CUstream stream = use_default_stream ? nullptr : side.get();
    scene.updates[0].location.stream = stream;
    engine.step(scene.updates);

    const cuda::Context::Scope scope(context);
    const std::vector<std::byte>& grad = scene.before[0].grad;
    const Slab staging(2 * grad.size());
    std::ranges::copy(grad, staging.bytes().begin());
    const cuda::PinnedRange pin(context, staging.bytes());
    const auto write_grad = [&](std::size_t offset) {
      context.api().copy_to_device(scene.grads.at(0).address(), &staging.bytes()[offset],
                                   grad.size(), stream);
    };
    write_grad(grad.size());  // zeros
    context.api().synchronize_stream(stream);
    stall(stream);
    write_grad(0);
    engine.step(scene.updates);
    scene.expect_bits_after(2);
    context.api().synchronize_stream(stream);
  }
}

TEST_F(PipelineTest, RunsOnAThreadWithNoContextAndLeavesNone) {
  Scene scene({1000}, {0});
  std::thread([&] {
    Engine().step(scene.updates);
    CUcontext current = nullptr;
    EXPECT_EQ(DRIVER(cuCtxGetCurrent)(&current), CUDA_SUCCESS);
    EXPECT_EQ(current, nullptr);
  }).join();
  scene.expect_bits_after(1);
}

TEST_F(PipelineTest, RefusesAGraphCaptureAndAnUnknownDeviceBeforeAnyWrite) {
  Scene scene({100, 100}, {Location::kHost, 0});
  Engine engine;
  engine.step(scene.updates);
  const cuda::Stream stream(scene.contexts[0]);
  const cuda::Context::Scope scope(scene.contexts[0]);
  scene.updates[1].location.stream = stream.get();
  ASSERT_EQ(DRIVER(cuStreamBeginCapture)(stream.get(), CU_STREAM_CAPTURE_MODE_RELAXED),
            CUDA_SUCCESS);
  EXPECT_THROW(engine.step(scene.updates), CudaError);
  CUgraph graph = nullptr;
  EXPECT_EQ(DRIVER(cuStreamEndCapture)(stream.get(), &graph), CUDA_SUCCESS);

  scene.updates[1].location = {.device = 99};
  EXPECT_THROW(engine.step(scene.updates), CudaError);
  scene.expect_bits_after(1);
}

TEST_F(SimulatedPipeline, PacksSmallTensorsAndMovesEachByteOnce) {
  Scene scene(std::vector<std::size_t>(500, 100), {0});
  Engine engine;
  configure_simulation({});
  engine.step(scene.updates);
  std::int64_t weight_bytes = 0;
  std::int64_t grad_bytes = 0;
  for (const Sample& sample : scene.samples) {
    weight_bytes += static_cast<std::int64_t>(100 * element_bytes(sample.format.weight));
    grad_bytes += static_cast<std::int64_t>(100 * element_bytes(sample.format.grad));
  }
  EXPECT_EQ(counts().copy_calls, 2);
  EXPECT_EQ(counts().downloaded_bytes, weight_bytes + grad_bytes);
  EXPECT_EQ(counts().uploaded_bytes, weight_bytes);
  scene.expect_bits_after(1);
}

TEST_F(SimulatedPipeline, PinsOneRingWhateverTheModel) {
  Scene scene({200000, 200000}, {0, device_count() - 1});
  Engine engine({.slot_bytes = kSmallSlot});
  engine.step(scene.updates);
  EXPECT_EQ(counts().pinned_bytes, kRingSlots * kSmallSlot);
}

TEST_F(SimulatedPipeline, EnginesOnSeveralThreadsTakeTurnsOnOneRingAndOnePairOfStreams) {
  std::deque<Scene> scenes;
  std::deque<Engine> engines;
  for (int i = 0; i < 4; ++i) {
    scenes.emplace_back(mixed_counts(), std::vector{0});
    engines.emplace_back(EngineConfig{.slot_bytes = kSmallSlot});
  }
  configure_simulation({.download_jitter_us = 50, .upload_jitter_us = 50});
  {
    std::vector<std::jthread> threads;
    threads.reserve(engines.size());
    for (std::size_t i = 0; i < engines.size(); ++i) {
      threads.emplace_back([&, i] {
        engines[i].submit(scenes[i].updates);
        engines[i].step(scenes[i].updates);
      });
    }
  }
  EXPECT_EQ(counts().pinned_bytes, kRingSlots * kSmallSlot);
  EXPECT_EQ(counts().streams, 2);
  for (Scene& scene : scenes) scene.expect_bits_after(2);
}

TEST_F(SimulatedPipeline, SendsNoBatchWhereTheDeviceCannotUseHostAddresses) {
  Scene scene(mixed_counts(), {0});
  configure_simulation({.wsl = 1});
  Engine().step(scene.updates);
  scene.expect_bits_after(1);
}

TEST_F(SimulatedPipeline, StagesInPageableMemoryWithOneWarningIfPinningFails) {
  Scene scene(mixed_counts(), {0});
  Engine engine({.slot_bytes = kSmallSlot});
  configure_simulation({.download_jitter_us = 100, .upload_jitter_us = 100});
  DRIVER(simulation_fail)("cuMemHostRegister_v2", 3, CUDA_ERROR_OUT_OF_MEMORY);
  engine.step(scene.updates);
  engine.step(scene.updates);
  EXPECT_EQ(engine.take_warnings().size(), 1U);
  EXPECT_EQ(counts().pinned_bytes, 0);
  scene.expect_bits_after(2);
}

TEST_F(SimulatedPipeline, AFailureOfAnyCallChangesNothingOrSaysSo) {
  int clean = 0;
  int partial = 0;
  for (std::int64_t nth = 1;; ++nth) {
    SCOPED_TRACE(nth);
    Scene scene({900, 3, 3, 3, 3, 3, 50}, {0, 0, 0, 0, 0, 0, Location::kHost});
    Engine engine({.slot_bytes = 1024});
    configure_simulation({.upload_jitter_us = 50});
    DRIVER(simulation_fail)(nullptr, nth, CUDA_ERROR_ILLEGAL_ADDRESS);
    try {
      engine.step(scene.updates);
      const bool reached = counts().calls >= nth;
      configure_simulation({});
      scene.expect_bits_after(1);
      if (!reached) break;
    } catch (const CudaError&) {
      ++clean;
      scene.expect_bits_after(0);
      engine.step(scene.updates);
      scene.expect_bits_after(1);
    } catch (const PartialStep& error) {
      ++partial;
      EXPECT_NE(std::string(error.what()).find("CUDA_ERROR_ILLEGAL_ADDRESS"), std::string::npos);
      EXPECT_EQ(counts().queued_operations, 0);
    }
  }
  EXPECT_GT(clean, 20);
  EXPECT_GT(partial, 20);
}

}  // namespace
}  // namespace hostadam::testing
