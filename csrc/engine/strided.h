#pragma once

// Copies between a non-contiguous array and a contiguous run of its elements.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <span>

#include "hostadam/engine.h"

namespace hostadam {

/// The number of elements from the first to the last of the array, the gaps included.
inline std::size_t extent_of(std::span<const Dimension> layout) {
  std::size_t extent = 1;
  for (const auto& [size, stride] : layout) extent += (size - 1) * stride;
  return extent;
}

/// Whether `layout` has `count` elements, and each dimension steps past all those before it, so
/// that no two elements share memory.
inline bool is_layout_of(std::span<const Dimension> layout, std::size_t count) {
  std::size_t elements = 1;
  for (std::size_t d = 0; d < layout.size(); ++d) {
    if (layout[d].stride < extent_of(layout.first(d))) return false;
    elements *= layout[d].size;
  }
  return elements == count && layout.size() <= kMostDimensions;
}

/// Calls `visit(address, done, length)` for each stretch of the innermost dimension among the
/// `count` elements from `first` on. `address` is in elements, and `done` counts from `first`.
template <class Visit>
void for_each_row(std::span<const Dimension> layout, std::size_t first, std::size_t count,
                  const Visit& visit) {
  std::array<std::size_t, kMostDimensions> index{};
  std::size_t address = 0;
  for (std::size_t d = 0; d < layout.size(); ++d) {
    index[d] = first % layout[d].size;
    first /= layout[d].size;
    address += index[d] * layout[d].stride;
  }
  for (std::size_t done = 0; done < count;) {
    const std::size_t length = std::min(layout[0].size - index[0], count - done);
    visit(address, done, length);
    done += length;
    address -= index[0] * layout[0].stride;
    index[0] = 0;
    for (std::size_t d = 1; d < layout.size(); ++d) {
      address += layout[d].stride;
      if (++index[d] < layout[d].size) break;
      address -= layout[d].size * layout[d].stride;
      index[d] = 0;
    }
  }
}

/// Copies `count` elements of `width` bytes. It touches nothing between them, since a gap may hold
/// another tensor.
template <std::size_t width>
void copy_row(std::byte* to, std::size_t to_stride, const std::byte* from, std::size_t from_stride,
              std::size_t count) {
  if (to_stride == 1 && from_stride == 1) {
    std::memcpy(to, from, count * width);
    return;
  }
#pragma GCC unroll 8
  for (std::size_t i = 0; i < count; ++i) {
    std::memcpy(to + (i * to_stride * width), from + (i * from_stride * width), width);
  }
}

}  // namespace hostadam
