#include "ceiling.h"

#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <stdexcept>
#include <xsimd/xsimd.hpp>

#include "engine/stopwatch.h"
#include "memory/slab.h"

struct Ceiling {
  static constexpr std::size_t kBufferBytes = std::size_t{3} << 29;
  static constexpr std::size_t kLine = 16;
  static constexpr std::array<std::size_t, 4> kStreams{1, 2, 4, 8};
  static constexpr std::array<std::size_t, 4> kAhead{0, 256, 512, 1024};
  static constexpr std::size_t kShapes = kStreams.size() * kAhead.size();

  explicit Ceiling(int thread_count) : threads(thread_count), arena(thread_count) {
    const std::size_t unit = kLine * threads * kStreams.back();
    count = ((kBufferBytes / sizeof(float)) - kAhead.back()) / unit * unit;
    pass(0);
    for (std::size_t i = 0; i < 2 * kShapes; ++i) measure();
    if (data()[0] != passes || data()[count - 1] != passes) {
      throw std::logic_error("the bandwidth probe did not reach the whole buffer");
    }
  }

  [[nodiscard]] float* data() const { return reinterpret_cast<float*>(slab.bytes().data()); }

  /// Each thread walks `parts` parts of its share side by side, prefetching `distance` floats on.
  static void walk(float* share, std::size_t length, std::size_t parts, std::size_t distance) {
    using Floats = xsimd::batch<float>;
    for (std::size_t i = 0; i < length; i += kLine) {
      for (std::size_t part = 0; part < parts; ++part) {
        float* line = share + (part * length) + i;
        if (distance != 0) __builtin_prefetch(line + distance);
        for (std::size_t k = 0; k < kLine; k += Floats::size) {
          (Floats::load_aligned(line + k) + 1.0F).store_aligned(line + k);
        }
      }
    }
  }

  /// The best shape so far meets another each time, since which is best drifts with the machine.
  double measure() {
    challenger = (challenger + 1) % kShapes;
    const double held = pass(best);
    const double tried = pass(challenger);
    if (tried > held) best = challenger;
    return std::max(held, tried);
  }

  double pass(std::size_t shape) {
    const std::size_t parts = kStreams.at(shape / kAhead.size());
    const std::size_t distance = kAhead.at(shape % kAhead.size());
    const std::size_t share = count / threads;
    hostadam::Stopwatch watch;
    arena.execute([&] {
      tbb::parallel_for(0, threads, [&](int thread) {
        walk(data() + (thread * share), share / parts, parts, distance);
      });
    });
    ++passes;
    return static_cast<double>(2 * count * sizeof(float)) / watch.lap();
  }

  int threads;
  tbb::task_arena arena;
  hostadam::Slab slab{kBufferBytes};
  std::size_t count = 0;
  std::size_t best = 0;
  std::size_t challenger = 0;
  float passes = 0;
};

Ceiling* ceiling_create(int threads) { return new Ceiling(threads); }

double ceiling_measure(Ceiling* ceiling) { return ceiling->measure(); }

void ceiling_destroy(Ceiling* ceiling) { delete ceiling; }
