#pragma once

#include <sys/types.h>

#include <cstddef>
#include <span>

namespace hostadam {

inline constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

template <class T>
constexpr T round_up(T value, T multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

std::size_t page_bytes();

/// One anonymous mapping on huge pages. At fork it is neither copied nor charged again, and the
/// child faults on any access to it, unless inherit_at_next_fork() has named it.
class Slab {
 public:
  /// Throws OutOfMemory.
  explicit Slab(std::size_t size_bytes, int numa_node = -1);
  Slab(const Slab&) = delete;
  Slab& operator=(const Slab&) = delete;
  ~Slab();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

  /// Gives back the whole pages within `part`.
  void discard(std::span<std::byte> part) const;

 private:
  std::span<std::byte> bytes_;
  pid_t owner_;
};

}  // namespace hostadam
