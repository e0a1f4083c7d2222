#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cuda/link.h"
#include "cuda/staging_ring.h"
#include "engine/work_list.h"
#include "host/thread_team.h"

namespace hostadam {

/// Takes CUDA tensors through the ring, so that download, update and upload are all busy at once.
class Pipeline {
 public:
  Pipeline(const Kernel& kernel, ThreadTeam& team, const EngineConfig& config);

  /// Updates the round's CUDA tensors, and sets `wrote` just before the first write to any state.
  /// No copy is in flight when it returns or throws.
  void run(const Round& round, bool& wrote, StepSeconds& seconds,
           std::vector<std::string>& warnings);

  [[nodiscard]] std::size_t staging_bytes() const { return ring_ ? ring_->size_bytes() : 0; }

 private:
  struct Chunk;

  std::vector<Chunk> cut_into_chunks(const Round& round, std::vector<std::string>& warnings);
  cuda::Link& open_link(int device, std::vector<std::string>& warnings);
  void stream_chunks(std::vector<Chunk>& chunks, bool& wrote, StepSeconds& seconds);

  const Kernel& kernel_;
  ThreadTeam& team_;
  std::size_t slot_bytes_;
  int numa_node_;
  std::map<int, cuda::Link> links_;
  /// After the links: it is pinned within the context of one of them.
  std::optional<cuda::StagingRing> ring_;
};

}  // namespace hostadam
