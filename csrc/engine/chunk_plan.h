#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "memory/slab.h"

namespace hostadam {

/// The part of one tensor that falls in a range of a plan.
struct Piece {
  std::size_t tensor;
  /// Of its first element, within the tensor and within the plan.
  std::size_t offset;
  std::size_t position;
  std::size_t count;
};

/// Lays tensors end to end, each starting on a multiple of `alignment`. Any range of that line is a
/// chunk: it cuts large tensors and packs small ones, with no table that grows with their size.
class ChunkPlan {
 public:
  explicit ChunkPlan(std::size_t alignment) : alignment_(alignment) {}

  void append(std::size_t count) { place(round_up(length(), alignment_), count); }

  /// Also makes the line's multiples of `block` cut this tensor only at its own multiples of it.
  void append_in_blocks(std::size_t count, std::size_t block) {
    const std::size_t start = round_up(length(), alignment_);
    place((start % block) + count > block ? round_up(start, block) : start, count);
  }

  [[nodiscard]] std::size_t length() const { return extents_.empty() ? 0 : extents_.back().end; }

  /// Calls `visit(Piece)` for each non-empty piece in [begin, end), in order.
  template <class Visit>
  void for_each_piece(std::size_t begin, std::size_t end, const Visit& visit) const {
    auto extent = std::ranges::upper_bound(extents_, begin, {}, &Extent::end);
    for (; extent != extents_.end() && extent->start < end; ++extent) {
      const std::size_t first = std::max(begin, extent->start);
      const std::size_t last = std::min(end, extent->end);
      if (first >= last) continue;
      visit(Piece{.tensor = static_cast<std::size_t>(extent - extents_.begin()),
                  .offset = first - extent->start,
                  .position = first,
                  .count = last - first});
    }
  }

 private:
  struct Extent {
    std::size_t start;
    std::size_t end;
  };

  void place(std::size_t start, std::size_t count) {
    extents_.push_back({.start = start, .end = start + count});
  }

  std::size_t alignment_;
  std::vector<Extent> extents_;
};

constexpr std::size_t chunks_in(std::size_t length, std::size_t chunk) {
  return (length + chunk - 1) / chunk;
}

}  // namespace hostadam
