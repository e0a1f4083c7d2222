#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#pragma GCC visibility push(default)
namespace hostadam {

class Slab;

/// Zero-filled host memory cut from a huge-page slab. By default, a forked child does not inherit
/// it.
class Block {
 public:
  Block(std::shared_ptr<Slab> slab, std::span<std::byte> bytes);
  Block(Block&&) noexcept = default;
  Block& operator=(Block&&) = delete;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  /// Returns the block's pages to the system, even while others keep the slab mapped.
  ~Block();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::shared_ptr<Slab> slab_;
  std::span<std::byte> bytes_;
};

/// Packs one block per size, each on a cache line of its own, into slabs of just the size needed.
/// Pages come from `numa_node`, if one is given, while it has any, unless the calling thread has a
/// memory policy. No page is touched. Throws OutOfMemory.
std::vector<Block> allocate_blocks(std::span<const std::size_t> sizes_bytes, int numa_node = -1);

/// Lets the next child that the calling thread forks inherit the slabs of these blocks. Until that
/// child ends, Linux copies each of their pages that either process writes.
void inherit_at_next_fork(std::span<const Block* const> blocks);

/// Whether `address` lies in a slab that this process has allocated or inherited.
bool is_pooled(const void* address);

}  // namespace hostadam
#pragma GCC visibility pop
