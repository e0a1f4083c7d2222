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

  explicit Ceiling(int thread_count) : threads(thread_count), arena(thread_count) {
    const std::size_t unit = kLine * threads * kStreams.back();
    count = ((kBufferBytes / sizeof(float)) - kAhead.back()) / unit * unit;
    pass(1, 0);
    // Each trial is set against a plain stream just before it, because the machine's speed drifts.
    double best = 0;
    for (const std::size_t parts : kStreams) {
      for (const std::size_t distance : kAhead) {
        std::array<double, 3> gains{};
        for (double& gain : gains) gain = pass(parts, distance) / pass(1, 0);
        std::ranges::sort(gains);
        if (gains[1] <= best) continue;
        best = gains[1];
        streams = parts;
        ahead = distance;
      }
    }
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

  double pass(std::size_t parts, std::size_t distance) {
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
  std::size_t streams = 1;
  std::size_t ahead = 0;
  float passes = 0;
};

Ceiling* ceiling_create(int threads) { return new Ceiling(threads); }

double ceiling_measure(Ceiling* ceiling) { return ceiling->pass(ceiling->streams, ceiling->ahead); }

void ceiling_destroy(Ceiling* ceiling) { delete ceiling; }
