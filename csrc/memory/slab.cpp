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
#include <set>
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

/// The starts of the slabs that this thread's next child is to inherit.
thread_local std::set<std::byte*> to_inherit;  // NOLINT(*-avoid-non-const-global-variables)

void before_fork() {
  SlabList& list = slab_list();
  list.mutex.lock();
  std::erase_if(to_inherit, [&](std::byte* start) {
    const auto slab = list.size_by_start.find(start);
    return slab == list.size_by_start.end() || madvise(start, slab->second, MADV_DOFORK) != 0;
  });
}

void after_fork() {
  SlabList& list = slab_list();
  for (std::byte* start : to_inherit) madvise(start, list.size_by_start.at(start), MADV_DONTFORK);
  to_inherit.clear();
  list.mutex.unlock();
}

// MADV_DONTFORK leaves holes in the child. Its next mmap would fill one, and a state tensor would
// then read that memory as its own.
void after_fork_in_child() {
  std::erase_if(slab_list().size_by_start, [](const auto& slab) {
    if (to_inherit.contains(slab.first)) return false;
    reserve(slab.first, slab.second);
    return true;
  });
  after_fork();
}

// Registered at load, since a child runs its handlers in the order of registration.
[[gnu::constructor]] void install_fork_handlers() {
  pthread_atfork(before_fork, after_fork, after_fork_in_child);
}

/// Returns the start of the slab that holds `address`, or null.
std::byte* slab_at(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  SlabList& list = slab_list();
  const std::scoped_lock lock(list.mutex);
  auto slab = list.size_by_start.upper_bound(byte);
  if (slab == list.size_by_start.begin()) return nullptr;
  --slab;
  return std::less<>()(byte, slab->first + slab->second) ? slab->first : nullptr;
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

/// Whether the calling thread has a memory policy, such as numactl sets. One for a range of
/// addresses would take precedence over it.
bool has_memory_policy() {
  int mode = MPOL_DEFAULT;
  syscall(SYS_get_mempolicy, &mode, nullptr, 0UL, nullptr, 0UL);
  return mode != MPOL_DEFAULT;
}

/// Containers often refuse the call, and first touch then decides.
void prefer_node(std::span<std::byte> bytes, int node) {
  constexpr int kMostNodes = 1024;
  if (node < 0 || node >= kMostNodes || has_memory_policy()) return;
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

void inherit_at_next_fork(std::span<const Block* const> blocks) {
  for (const Block* block : blocks) to_inherit.insert(slab_at(block->bytes().data()));
}

bool is_pooled(const void* address) { return slab_at(address) != nullptr; }

}  // namespace hostadam
