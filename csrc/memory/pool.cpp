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
constexpr std::size_t kMostBlockBytes = std::size_t{1} << 60;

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
    std::size_t end = blocks.size();
    std::size_t total = footprint(sizes_bytes[end++]);
    while (end < sizes_bytes.size() && total + footprint(sizes_bytes[end]) <= kMostSlabBytes) {
      total += footprint(sizes_bytes[end++]);
    }

    const auto slab = std::make_shared<Slab>(total, numa_node);
    for (std::size_t offset = 0; blocks.size() < end;) {
      const std::size_t size = sizes_bytes[blocks.size()];
      blocks.emplace_back(slab, slab->bytes().subspan(offset, size));
      offset += footprint(size);
    }
  }
  return blocks;
}

}  // namespace hostadam
