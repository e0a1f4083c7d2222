#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <iterator>

namespace simulated_gpu {
namespace {

constexpr std::uintptr_t kDeviceBit = std::uintptr_t{1} << 54;
constexpr std::size_t kLargeBytes = std::size_t{64} << 20;

std::uintptr_t number(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

std::byte* pointer(std::uintptr_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

bool is_on_device(const void* address) { return (number(address) & kDeviceBit) != 0; }

std::byte* backing(const void* address) { return pointer(number(address) & ~kDeviceBit); }

void* map_device_memory(std::size_t size_bytes) {
  // A shared mapping is not counted in RssAnon or copied by a fork, and neither is a GPU's memory.
  void* memory = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  if (size_bytes <= kLargeBytes) std::memset(memory, 0xff, size_bytes);
  return pointer(number(memory) | kDeviceBit);
}

void unmap_device_memory(const void* address, std::size_t size_bytes) {
  munmap(backing(address), size_bytes);
}

void fill_device_memory(const void* address, int value, std::size_t size_bytes) {
  std::byte* start = backing(address);
  const std::size_t whole_pages = size_bytes - (size_bytes % getpagesize());
  // The kernel refuses a start that is not aligned to a page.
  const bool removed =
      value == 0 && size_bytes > kLargeBytes && madvise(start, whole_pages, MADV_REMOVE) == 0;
  const std::size_t done = removed ? whole_pages : 0;
  std::memset(start + done, value, size_bytes - done);
}

const Range* Ranges::containing(const void* start, std::size_t size_bytes) const {
  const auto next = upper_bound(start);
  if (next == begin()) return nullptr;
  const auto& [first, range] = *std::prev(next);
  return number(start) + size_bytes <= number(first) + range.size_bytes ? &range : nullptr;
}

bool Ranges::intersects(const void* start, std::size_t size_bytes) const {
  const auto next = lower_bound(start);
  return containing(start, 1) != nullptr ||
         (next != end() && number(next->first) < number(start) + size_bytes);
}

}  // namespace simulated_gpu
