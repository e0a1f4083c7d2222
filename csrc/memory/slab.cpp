#include "memory/slab.h"

#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <system_error>

#include "hostadam/errors.h"
#include "hostadam/pool.h"

namespace hostadam {
namespace {

/// Every live slab, for the fork handlers. Never destroyed: a slab may outlive static destructors.
struct SlabList {
  std::mutex mutex;
  std::map<std::byte*, std::size_t, std::less<>> size_by_start;
};

SlabList& slab_list() {
  static auto* const list = new SlabList;
  return *list;
}

/// Makes a range inaccessible, leaving alone any page that an earlier fork handler has mapped.
void reserve(std::byte* start, std::size_t size) {  // NOLINT(misc-no-recursion)
  void* got = mmap(start, size, PROT_NONE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE, -1, 0);
  if (got == start) return;
  if (got != MAP_FAILED) {
    munmap(got, size);  // Linux before 4.17 takes the address as a hint.
  } else if (errno != EEXIST) {
    return;
  }
  if (size == page_bytes()) return;
  const std::size_t half = round_up(size / 2, page_bytes());
  reserve(start, half);
  reserve(start + half, size - half);
}

// MADV_DONTFORK leaves holes in the child. Its next mmap would fill one, and a state tensor would
// then read that memory as its own.
void reserve_slabs_in_child() {
  SlabList& list = slab_list();
  for (const auto& [start, size] : list.size_by_start) reserve(start, size);
  list.size_by_start.clear();
  list.mutex.unlock();
}

// Registered at load, since a child runs its handlers in the order of registration.
[[gnu::constructor]] void install_fork_handlers() {
  pthread_atfork([] { slab_list().mutex.lock(); }, [] { slab_list().mutex.unlock(); },
                 reserve_slabs_in_child);
}

[[noreturn]] void throw_refused(const char* call, std::size_t size, int error) {
  throw OutOfMemory("cannot allocate " + std::to_string(size) + " bytes of host memory: " + call +
                    ": " + std::generic_category().message(error));
}

/// How far `address` is from the next multiple of `alignment`.
std::size_t padding(const std::byte* address, std::size_t alignment) {
  const auto value = reinterpret_cast<std::uintptr_t>(address);
  return round_up(value, alignment) - value;
}

std::span<std::byte> map_on_huge_page_boundary(std::size_t size) {
  void* mapped = mmap(nullptr, size + kHugePageBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw_refused("mmap", size, errno);
  auto* raw = static_cast<std::byte*>(mapped);
  const std::size_t head = padding(raw, kHugePageBytes);
  if (head != 0) munmap(raw, head);
  munmap(raw + head + size, kHugePageBytes - head);
  return {raw + head, size};
}

/// Containers often refuse the call, and first touch then decides.
void prefer_node(std::span<std::byte> bytes, int node) {
  constexpr int kMostNodes = 1024;
  if (node < 0 || node >= kMostNodes) return;
  std::array<std::uint64_t, kMostNodes / 64> mask{};
  mask.at(node / 64) = std::uint64_t{1} << (node % 64);
  syscall(SYS_mbind, bytes.data(), bytes.size(), MPOL_PREFERRED, mask.data(), kMostNodes + 1, 0);
}

}  // namespace

std::size_t page_bytes() { return static_cast<std::size_t>(getpagesize()); }

Slab::Slab(std::size_t size_bytes, int numa_node) : owner_(getpid()) {
  SlabList& list = slab_list();
  // Held throughout, so that no fork sees the slab mapped but unlisted.
  const std::scoped_lock lock(list.mutex);
  bytes_ = map_on_huge_page_boundary(round_up(size_bytes, page_bytes()));
  try {
    if (madvise(bytes_.data(), bytes_.size(), MADV_DONTFORK) != 0) {
      throw_refused("madvise", bytes_.size(), errno);
    }
    list.size_by_start.emplace(bytes_.data(), bytes_.size());
  } catch (...) {
    munmap(bytes_.data(), bytes_.size());
    throw;
  }
  // A kernel without transparent huge pages refuses, and small pages serve.
  madvise(bytes_.data(), bytes_.size(), MADV_HUGEPAGE);
  prefer_node(bytes_, numa_node);
}

Slab::~Slab() {
  if (getpid() != owner_) return;
  SlabList& list = slab_list();
  const std::scoped_lock lock(list.mutex);
  list.size_by_start.erase(bytes_.data());
  munmap(bytes_.data(), bytes_.size());
}

void Slab::discard(std::span<std::byte> part) const {
  const std::size_t page = page_bytes();
  const std::size_t head = padding(part.data(), page);
  if (part.size() < head + page || getpid() != owner_) return;
  madvise(part.data() + head, (part.size() - head) / page * page, MADV_DONTNEED);
}

bool is_pooled(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  SlabList& list = slab_list();
  const std::scoped_lock lock(list.mutex);
  auto slab = list.size_by_start.upper_bound(byte);
  if (slab == list.size_by_start.begin()) return false;
  --slab;
  return std::less<>()(byte, slab->first + slab->second);
}

}  // namespace hostadam
