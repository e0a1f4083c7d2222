// The memory bandwidth ceiling: adds 1 to every float, in place, and does nothing else.

#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <cstddef>
#include <xsimd/xsimd.hpp>

/// Each thread walks `streams` parts of its share side by side, prefetching `ahead` floats on, or
/// not at all if that is 0. `count` is a multiple of 16 * threads * streams, and `data` has `ahead`
/// more.
extern "C" [[gnu::visibility("default")]] void add_one(float* data, std::size_t count, int threads,
                                                       std::size_t streams, std::size_t ahead) {
  using Floats = xsimd::batch<float>;
  constexpr std::size_t kLine = 16;
  const std::size_t part = count / threads / streams;
  tbb::task_arena(threads).execute([=] {
    tbb::parallel_for(0, threads, [=](int thread) {
      const std::size_t length = part;
      const std::size_t parts = streams;
      const std::size_t distance = ahead;
      float* const share = data + (thread * parts * length);
      for (std::size_t i = 0; i < length; i += kLine) {
        for (std::size_t stream = 0; stream < parts; ++stream) {
          float* line = share + (stream * length) + i;
          if (distance != 0) __builtin_prefetch(line + distance);
          for (std::size_t k = 0; k < kLine; k += Floats::size) {
            (Floats::load_aligned(line + k) + 1.0F).store_aligned(line + k);
          }
        }
      }
    });
  });
}
