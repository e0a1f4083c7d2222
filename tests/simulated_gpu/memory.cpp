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

void* map(std::size_t size_bytes, int protection, int sharing, const void* at) {
  const int flags = sharing | MAP_ANONYMOUS | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0);
  void* memory = mmap(backing(at), size_bytes, protection, flags, -1, 0);
  return memory == MAP_FAILED ? nullptr : pointer(number(memory) | kDeviceBit);
}

}  // namespace

bool is_on_device(const void* address) { return (number(address) & kDeviceBit) != 0; }

std::byte* backing(const void* address) { return pointer(number(address) & ~kDeviceBit); }

void* map_device_memory(std::size_t size_bytes, bool poisons, const void* at) {
  // A shared mapping is not counted in RssAnon or copied by a fork, and neither is a GPU's memory.
  void* address = map(size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, at);
  if (address != nullptr && poisons && size_bytes <= kLargeBytes) {
    std::memset(backing(address), 0xff, size_bytes);
  }
  return address;
}

void* reserve_device_addresses(std::size_t size_bytes, const void* at) {
  return map(size_bytes, PROT_NONE, MAP_PRIVATE, at);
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
  auto next = upper_bound(start);
  if (next == begin()) return nullptr;
  const auto& [first, range] = *std::prev(next);
  std::uintptr_t reach = number(first) + range.size_bytes;
  for (; reach < number(start) + size_bytes; ++next) {
    if (!range.joins_the_next || next == end() || number(next->first) != reach) return nullptr;
    reach += next->second.size_bytes;
  }
  return &range;
}

bool Ranges::intersects(const void* start, std::size_t size_bytes) const {
  const auto next = lower_bound(start);
  return containing(start, 1) != nullptr ||
         (next != end() && number(next->first) < number(start) + size_bytes);
}

}  // namespace simulated_gpu
