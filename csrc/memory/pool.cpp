#include "hostadam/pool.h"

#include <algorithm>
#include <string>
#include <utility>

#include "hostadam/errors.h"
#include "memory/slab.h"

namespace hostadam {
namespace {

/// A larger block gets a slab to itself.
constexpr std::size_t kMostSlabBytes = std::size_t{256} << 20;
constexpr std::size_t kBlockAlignment = 64;
/// Past any address space, and far enough from overflow for the sums below.
constexpr std::size_t kMostBlockBytes = std::size_t{1} << 56;

/// Arrays that are walked side by side run about 10% slower if they start alike within a page, so
/// each large one starts a few cache lines after the one before.
constexpr std::size_t kStaggerBytes = 13 * kBlockAlignment;
constexpr std::size_t kStaggerPeriod = 4096;
constexpr std::size_t kFewestBytesToStagger = std::size_t{1} << 20;

std::size_t start_of(std::size_t index, std::size_t size, std::size_t first_free) {
  if (size < kFewestBytesToStagger) return first_free;
  return first_free + ((((index + 1) * kStaggerBytes) - first_free) % kStaggerPeriod);
}

std::size_t footprint(std::size_t size) {
  if (size > kMostBlockBytes) {
    throw OutOfMemory("cannot allocate " + std::to_string(size) + " bytes of host memory");
  }
  return round_up(std::max<std::size_t>(size, 1), kBlockAlignment);
}

}  // namespace

Block::Block(std::shared_ptr<Slab> slab, std::span<std::byte> bytes)
    : slab_(std::move(slab)), bytes_(bytes) {}

Block::~Block() {
  if (slab_) slab_->discard(bytes_);
}

std::vector<Block> allocate_blocks(std::span<const std::size_t> sizes_bytes, int numa_node) {
  std::vector<Block> blocks;
  blocks.reserve(sizes_bytes.size());
  while (blocks.size() < sizes_bytes.size()) {
    std::vector<std::size_t> starts;
    std::size_t total = 0;
    for (std::size_t i = blocks.size(); i < sizes_bytes.size(); ++i) {
      const std::size_t start = start_of(i, sizes_bytes[i], total);
      const std::size_t end = start + footprint(sizes_bytes[i]);
      if (end > kMostSlabBytes && !starts.empty()) break;
      starts.push_back(start);
      total = end;
    }

    const auto slab = std::make_shared<Slab>(total, numa_node);
    for (const std::size_t start : starts) {
      blocks.emplace_back(slab, slab->bytes().subspan(start, sizes_bytes[blocks.size()]));
    }
  }
  return blocks;
}

}  // namespace hostadam
