// hostadam-bench: sweeps the engine over sizes, formats, instruction sets and threads.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <iostream>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <thread>

#include "../../tests/cpp/gpu.h"
#include "ceiling.h"
#include "engine/stopwatch.h"
#include "hostadam/errors.h"
#include "workload.h"

namespace hostadam::bench {
namespace {

constexpr int kRounds = 9;
constexpr int kCheckedSteps = 2;

/// Seconds a call. A short one is repeated for a few milliseconds.
double timed(const std::function<void()>& call) {
  // The previous contender's threads spin for a while before they sleep.
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  Stopwatch watch;
  double seconds = 0;
  int calls = 0;
  for (int batch = 1; seconds < 0.005; batch *= 2) {
    for (int i = 0; i < batch; ++i) call();
    calls += batch;
    seconds += watch.lap();
  }
  return seconds / calls;
}

double ceiling_bytes_per_second(int threads) {
  static std::map<int, std::shared_ptr<Ceiling>> ceilings;
  if (!ceilings[threads]) ceilings[threads].reset(ceiling_create(threads), ceiling_destroy);
  return ceiling_measure(ceilings[threads].get());
}

/// Puts a workload's weight and gradient on device 0.
struct OnGpu {
  explicit OnGpu(const Spans& host)
      : weight(context, bytes(host.weight, host)), grad(context, bytes(host.grad, host)) {}

  static std::vector<std::byte> bytes(const void* data, const Spans& spans) {
    const auto* first = static_cast<const std::byte*>(data);
    return {first, first + (spans.count * element_bytes(spans.weight_dtype))};
  }

  cuda::Context context{0};
  testing::DeviceBuffer weight;
  testing::DeviceBuffer grad;
};

void measure(benchmark::State& state, const Case& shape) {
  Workload workload(shape);
  Engine engine({.num_threads = shape.threads, .isa = shape.isa});
  TensorUpdate tensor{.spans = workload.spans, .options = kOptions, .step = 0, .location = {}};
  std::unique_ptr<OnGpu> gpu;
  if (shape.on_gpu) {
    gpu = std::make_unique<OnGpu>(workload.spans);
    tensor.spans.weight = gpu->weight.pointer();
    tensor.spans.grad = gpu->grad.pointer();
    tensor.location.device = 0;
    if (testing::is_simulated()) state.SetLabel("simulated");
  }
  const auto step = [&] {
    ++tensor.step;
    engine.step({&tensor, 1});
  };
  for (int i = 0; i < kCheckedSteps; ++i) step();
  if (gpu) std::ranges::copy(gpu->weight.read(), static_cast<std::byte*>(workload.spans.weight));
  workload.check(kCheckedSteps);

  std::map<std::string, std::function<void()>> others;
#ifdef HOSTADAM_WITH_LIBTORCH
  if (!gpu) {
    others["fused_time_ratio"] = libtorch_recipe(workload, shape.threads);
    others["libtorch_api_time_ratio"] = libtorch_front_end(workload, shape);
  }
#endif
  for (const auto& [name, other] : others) other();

  std::map<std::string, std::vector<double>> figures;
  while (state.KeepRunning()) {
    const double ceiling = ceiling_bytes_per_second(shape.threads);
    const double seconds = timed(step);
    state.SetIterationTime(seconds);
    const double rate = static_cast<double>(shape.elements) / seconds;
    figures["params_per_s"].push_back(rate);
    figures["GB_per_s"].push_back(rate * workload.bytes_per_parameter() / 1e9);
    figures["of_ceiling"].push_back(rate * workload.bytes_per_parameter() / ceiling);
    for (const auto& [name, other] : others) figures[name].push_back(timed(other) / seconds);
  }
  for (auto& [name, values] : figures) {
    std::ranges::sort(values);
    state.counters[name] = values[values.size() / 2];
  }
}

bool has_gpu() {
  try {
    return testing::device_count() > 0;
  } catch (const CudaError&) {
    return false;
  }
}

void add_case(const Case& shape, bool& failed) {
  const std::array weights{"fp32", "bf16", "fp16"};
  const std::array states{"fp32", "bf16", "int8"};
  const std::string bits =
      shape.weight_bits == WeightBits::Bits32
          ? ""
          : ", " + std::to_string(static_cast<int>(shape.weight_bits)) + " bits";
  const std::string name = std::string(shape.on_gpu ? "gpu" : "host") +
                           "/elements:" + std::to_string(shape.elements) +
                           "/weight:" + weights.at(static_cast<std::size_t>(shape.weight)) + bits +
                           "/state:" + states.at(static_cast<std::size_t>(shape.state)) + "/" +
                           shape.isa + "/threads:" + std::to_string(shape.threads);
  const auto run = [shape, &failed](benchmark::State& state) {
    try {
      measure(state, shape);
    } catch (const std::exception& error) {
      failed = true;
      state.SkipWithError(error.what());
    }
  };
  benchmark::RegisterBenchmark(name.c_str(), run)
      ->UseManualTime()
      ->Iterations(kRounds)
      ->Unit(benchmark::kMicrosecond);
}

void add_cases(std::size_t elements, bool& failed) {
  constexpr std::array kWeights{std::pair{DType::Float32, WeightBits::Bits32},
                                std::pair{DType::BFloat16, WeightBits::Bits32},
                                std::pair{DType::BFloat16, WeightBits::Bits24},
                                std::pair{DType::BFloat16, WeightBits::Bits16},
                                std::pair{DType::Float16, WeightBits::Bits32}};
  const int all = Engine().num_threads();
  for (const std::string_view isa : Kernel::available()) {
    for (const int threads : std::set{1, all}) {
      for (const auto& [weight, bits] : kWeights) {
        for (const StateDType state :
             {StateDType::Float32, StateDType::BFloat16, StateDType::Int8}) {
          add_case({elements, weight, bits, state, std::string(isa), threads, false}, failed);
          if (isa == Kernel::available().front() && threads == all && has_gpu()) {
            add_case({elements, weight, bits, state, std::string(isa), threads, true}, failed);
          }
        }
      }
    }
  }
}

}  // namespace
}  // namespace hostadam::bench

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  std::vector<std::size_t> sizes;
  for (const std::string_view text : std::span(argv + 1, argv + argc)) {
    const auto [end, error] = std::from_chars(text.begin(), text.end(), sizes.emplace_back());
    if (error == std::errc() && end == text.end() && sizes.back() != 0) continue;
    std::cerr << "hostadam-bench: '" << text << "' is not a number of elements\n"
              << "usage: hostadam-bench [ELEMENTS...] [--benchmark_filter=REGEX] "
                 "[--benchmark_out=FILE.json]\n";
    return 2;
  }
  if (sizes.empty()) sizes = {1000, std::size_t{1} << 20, std::size_t{1} << 27};

  bool failed = false;
  for (const std::size_t elements : sizes) hostadam::bench::add_cases(elements, failed);
  benchmark::ConsoleReporter table(benchmark::ConsoleReporter::OO_Tabular);
  const std::size_t ran = benchmark::RunSpecifiedBenchmarks(&table);
  return failed || ran == 0 ? 1 : 0;
} catch (const std::exception& error) {
  std::cerr << "hostadam-bench: " << error.what() << '\n';
  return 1;
}
