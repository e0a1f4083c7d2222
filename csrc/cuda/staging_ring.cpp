#include "cuda/staging_ring.h"

#include "hostadam/engine.h"
#include "hostadam/errors.h"

namespace hostadam::cuda {

StagingRing::StagingRing(const Context& context, std::size_t slot_bytes, int numa_node,
                         std::vector<std::string>& warnings)
    : stride_bytes_(round_up(slot_bytes, page_bytes())),
      slab_(kRingSlots * stride_bytes_, numa_node) {
  try {
    for (std::size_t index = 0; index < kRingSlots; ++index) {
      pins_.emplace_back(context, std::span(slot(index), stride_bytes_));
    }
  } catch (const CudaError& error) {
    pins_.clear();
    warnings.push_back(
        "cannot pin " + std::to_string(size_bytes()) +
        " bytes of staging memory, so copies will not overlap the update: " + error.what());
  }
}

}  // namespace hostadam::cuda
