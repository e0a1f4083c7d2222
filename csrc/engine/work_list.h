#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "engine/chunk_plan.h"
#include "hostadam/engine.h"

namespace hostadam {

/// Cuts fall on multiples of this, so that no two threads write one cache line.
inline constexpr std::size_t kCutElements = 64;
/// The least work that is worth handing to another thread: about ten microseconds.
inline constexpr std::size_t kGrainElements = 16384;

struct Job {
  const TensorUpdate* tensor;
  Coefficients coefficients;
};

/// The tensors of one device, which may be updated in any order. Job i is tensor i of the plan.
struct WorkList {
  std::vector<Job> jobs;
  ChunkPlan plan{kCutElements};
};

/// Work lists by device ordinal. No two weights in one round overlap.
using Round = std::map<int, WorkList>;

/// Validates every tensor and sorts the non-empty ones into rounds. There is a second round only
/// where weights share memory.
std::vector<Round> plan_rounds(std::span<const TensorUpdate> tensors, double grad_multiplier);

}  // namespace hostadam
