#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "cuda/link.h"
#include "engine/work_list.h"
#include "host/thread_team.h"

namespace hostadam {

/// Takes CUDA tensors through the ring, so that download, update and upload are all busy at once.
/// All pipelines of a process share the ring and the streams, and take turns to use them.
class Pipeline {
 public:
  Pipeline(const Kernel& kernel, const EngineConfig& config);

  /// Does the round's CUDA jobs, and sets `wrote` just before the first write to any state. No copy
  /// is in flight when it returns or throws.
  void run(const Round& round, ThreadTeam& team, const OnFinished& on_finished, bool& wrote,
           StepSeconds& seconds);

  /// These two may be called during run().
  [[nodiscard]] std::vector<std::string> take_warnings();
  [[nodiscard]] std::size_t staging_bytes() const;

 private:
  struct Chunk;
  struct Staging;

  std::vector<Chunk> cut_into_chunks(const Round& round);
  cuda::Link& open_link(int device);
  void stream_chunks(std::vector<Chunk>& chunks, ThreadTeam& team, const OnFinished& on_finished,
                     bool& wrote, StepSeconds& seconds);

  const Kernel& kernel_;
  std::size_t slot_bytes_;
  int numa_node_;
  std::shared_ptr<Staging> staging_;
  /// It guards the two members below.
  mutable std::mutex report_mutex_;
  std::vector<std::string> warnings_;
  std::size_t staging_bytes_ = 0;
};

}  // namespace hostadam
