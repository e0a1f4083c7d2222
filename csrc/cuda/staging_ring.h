#pragma once

#include <cstddef>
#include <deque>
#include <string>
#include <vector>

#include "cuda/resources.h"
#include "memory/slab.h"

namespace hostadam::cuda {

/// hostadam's only pinned memory: a fixed number of slots, whatever the model's size.
class StagingRing {
 public:
  /// Where pinning is refused, the slots stay pageable and `warnings` gains a line.
  StagingRing(const Context& context, std::size_t slot_bytes, int numa_node,
              std::vector<std::string>& warnings);

  [[nodiscard]] std::byte* slot(std::size_t index) const {
    return slab_.bytes().data() + (index * stride_bytes_);
  }

  [[nodiscard]] std::size_t size_bytes() const { return slab_.bytes().size(); }

 private:
  std::size_t stride_bytes_;
  Slab slab_;
  std::deque<PinnedRange> pins_;
};

}  // namespace hostadam::cuda
