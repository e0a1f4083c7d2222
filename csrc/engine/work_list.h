#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "engine/chunk_plan.h"
#include "engine/job.h"

namespace hostadam {

/// Cuts fall on multiples of this, so that no two threads write one cache line.
inline constexpr std::size_t kCutElements = 64;
/// The least work that is worth handing to another thread: about ten microseconds.
inline constexpr std::size_t kGrainElements = 16384;
static_assert(kGrainElements % kSumBlockElements == 0, "no two threads may share a block's sum");

/// The tensors of one device, which may be updated in any order. Job i is tensor i of the plan.
struct WorkList {
  std::vector<const Job*> jobs;
  ChunkPlan plan{kCutElements};

  /// The length of the stretches that are copied, and reported as finished, together.
  [[nodiscard]] std::size_t chunk_elements() const;
};

/// Work lists by device ordinal. No two jobs of one round write the same memory.
using Round = std::map<int, WorkList>;

/// Sorts the non-empty jobs into rounds. There is a second round only where weights share memory
/// or a gradient is offloaded twice.
std::vector<Round> plan_rounds(std::span<const Job> jobs);

/// Told of each job once all of it is in place. It may be empty, and then costs nothing.
using OnFinished = std::function<void(const Job&)>;

/// Tells `on_finished` of the jobs that end within [begin, end) of the list's plan.
void report_finished(const WorkList& list, std::size_t begin, std::size_t end,
                     const OnFinished& on_finished);

}  // namespace hostadam
