#include <gtest/gtest.h>

#include <random>

#include "engine/address_index.h"
#include "engine/byte_budget.h"

namespace hostadam::testing {
namespace {

TEST(ByteBudget, OneOversizedGradientLeavesTheBudgetToTheOthers) {
  ByteBudget budget(100);
  budget.add(60);
  EXPECT_FALSE(budget.admits(41));
  ASSERT_TRUE(budget.admits(500));
  budget.add(500);
  EXPECT_TRUE(budget.admits(40));
  EXPECT_FALSE(budget.admits(101));
  budget.remove(500);
  budget.remove(60);
  EXPECT_TRUE(budget.admits(100));
  EXPECT_TRUE(budget.admits(101));
  EXPECT_EQ(budget.peak_bytes(), 560U);
}

TEST(AddressIndex, AgreesWithALookAtEveryByte) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every run is the same
  for (int round = 0; round < 200; ++round) {
    std::vector<AddressIndex::Range> ranges;
    std::vector<std::size_t> last_by_byte(128);
    for (std::size_t job = 1; job < 1 + (random() % 12); ++job) {
      const std::uintptr_t start = random() % 96;
      ranges.push_back({.start = start, .end = start + (random() % 32), .job = job});
      for (std::uintptr_t byte = start; byte < ranges.back().end; ++byte) last_by_byte[byte] = job;
    }
    const AddressIndex index(ranges);
    for (std::uintptr_t start = 0; start < 112; ++start) {
      const std::uintptr_t end = start + (random() % 16);
      std::size_t expected = 0;
      for (std::uintptr_t byte = start; byte < end; ++byte) {
        expected = std::max(expected, last_by_byte[byte]);
      }
      ASSERT_EQ(index.last_job(start, end), expected) << round << " " << start << " " << end;
    }
  }
}

}  // namespace
}  // namespace hostadam::testing
