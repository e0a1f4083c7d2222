#include "hostadam/pool.h"

#include <gtest/gtest.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <thread>

#include "hostadam/errors.h"
#include "memory/slab.h"

namespace hostadam {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

std::vector<Block> allocate(const std::vector<std::size_t>& sizes) {
  return allocate_blocks(sizes);
}

std::size_t resident_bytes(std::span<std::byte> bytes) {
  const auto page = static_cast<std::size_t>(getpagesize());
  std::vector<unsigned char> pages(bytes.size() / page);
  EXPECT_EQ(mincore(bytes.data(), bytes.size(), pages.data()), 0);
  return page * static_cast<std::size_t>(std::ranges::count(pages, 1));
}

template <class Body>
int status_of_child(const Body& body) {
  const pid_t child = fork();
  if (child == 0) std::signal(SIGSEGV, SIG_DFL);  // A sanitizer has its own handler.
  if (child == 0) _exit(body());
  int status = 0;
  waitpid(child, &status, 0);
  return status;
}

TEST(Pool, BlocksAreZeroAlignedAndDisjoint) {
  const std::vector<std::size_t> sizes = {1, 0, 63, 65, 3 * kMiB, 4097};
  const auto blocks = allocate(sizes);
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const auto bytes = blocks[i].bytes();
    EXPECT_EQ(bytes.size(), sizes[i]);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(bytes.data()) % 64, 0U);
    EXPECT_EQ(std::ranges::count(bytes, std::byte{0}), std::ssize(bytes));
    EXPECT_TRUE(is_pooled(bytes.data()));
    std::ranges::fill(bytes, std::byte{0xff});
  }
  EXPECT_FALSE(is_pooled(sizes.data()));
}

TEST(Pool, AFreedBlockGivesItsPagesBackAndSparesItsNeighbour) {
  auto blocks = allocate({(4 * kMiB) + 100, 4 * kMiB});
  // Its whole pages.
  const auto address = reinterpret_cast<std::uintptr_t>(blocks[0].bytes().data());
  const auto first = blocks[0].bytes().subspan(-address % page_bytes(), 3 * kMiB);
  const auto second = blocks[1].bytes();
  EXPECT_EQ(resident_bytes(first), 0U);
  std::ranges::fill(first, std::byte{1});
  std::ranges::fill(second, std::byte{2});
  EXPECT_EQ(resident_bytes(first), first.size());
  {
    const Block freed = std::move(blocks[0]);
  }
  EXPECT_EQ(resident_bytes(first), 0U);
  EXPECT_EQ(std::ranges::count(second, std::byte{2}), std::ssize(second));
  blocks.clear();
  EXPECT_FALSE(is_pooled(first.data()));
}

TEST(Pool, AnImpossibleSizeIsNamed) {
  for (const std::size_t size : {std::size_t{1} << 58, SIZE_MAX}) {
    try {
      allocate({size});
      ADD_FAILURE() << size;
    } catch (const OutOfMemory& error) {
      EXPECT_NE(std::string(error.what()).find(std::to_string(size)), std::string::npos);
    }
  }
}

TEST(Pool, AForkedChildFaultsEvenAfterMappingMemoryOfItsOwn) {
  const auto blocks = allocate({8 * kMiB});
  const int status = status_of_child([&] {
    for (int i = 0; i < 256; ++i) {
      if (mmap(nullptr, kMiB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED)
        return 1;
    }
    const volatile std::byte* state = &blocks[0].bytes()[4 * kMiB];
    return static_cast<int>(*state);
  });
  EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV) << status;
}

TEST(Pool, OnlyTheNextChildInheritsABlockThatIsNamed) {
  const auto named = allocate({4 * kMiB});
  const auto other = allocate({4 * kMiB});
  named[0].bytes()[0] = std::byte{7};
  const auto read = [&] {
    const volatile std::byte* state = named[0].bytes().data();
    return is_pooled(other[0].bytes().data()) ? 1 : static_cast<int>(*state);
  };
  const Block* block = named.data();
  inherit_at_next_fork({&block, 1});
  const int first = status_of_child(read);
  EXPECT_TRUE(WIFEXITED(first) && WEXITSTATUS(first) == 7) << first;
  const int second = status_of_child(read);
  EXPECT_TRUE(WIFSIGNALED(second) && WTERMSIG(second) == SIGSEGV) << second;
}

TEST(Pool, AForkedChildMayDropItsBlocksAndAllocateItsOwn) {
  auto blocks = allocate({4 * kMiB});
  blocks[0].bytes()[0] = std::byte{7};
  const int status = status_of_child([&] {
    const auto own = allocate({4 * kMiB});
    own[0].bytes()[0] = std::byte{9};
    blocks.clear();
    return static_cast<int>(own[0].bytes()[0]);
  });
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 9) << status;
  EXPECT_EQ(blocks[0].bytes()[0], std::byte{7});
}

/// The policy of a slab that asks for node 0, on a thread that has `mode`. It is -1 without NUMA.
int slabs_policy_under(int mode) {
  int found = -1;
  std::thread([&] {
    const unsigned long first_node = mode == MPOL_DEFAULT ? 0 : 1;
    if (syscall(SYS_set_mempolicy, mode, &first_node, 2UL) != 0) return;
    const Slab slab(kMiB, 0);
    syscall(SYS_get_mempolicy, &found, nullptr, 0UL, slab.bytes().data(), MPOL_F_ADDR);
  }).join();
  return found;
}

TEST(Pool, APolicyOfTheUsersWinsOverThePreferredNode) {
  const int usual = slabs_policy_under(MPOL_DEFAULT);
  if (usual < 0) GTEST_SKIP() << "needs NUMA policies";
  EXPECT_EQ(usual, MPOL_PREFERRED);
  // A range with no policy of its own follows the thread's.
  EXPECT_EQ(slabs_policy_under(MPOL_INTERLEAVE), MPOL_DEFAULT);
  EXPECT_EQ(slabs_policy_under(MPOL_BIND), MPOL_DEFAULT);
}

}  // namespace
}  // namespace hostadam
