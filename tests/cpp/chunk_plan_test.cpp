#include "engine/chunk_plan.h"

#include <gtest/gtest.h>

#include <random>

namespace hostadam {
namespace {

void expect_each_element_once(const std::vector<std::size_t>& counts, std::size_t alignment,
                              std::size_t chunk) {
  ChunkPlan plan(alignment);
  for (const std::size_t count : counts) plan.append(count);
  std::vector<std::size_t> covered(counts.size());
  for (std::size_t k = 0; k < chunks_in(plan.length(), chunk); ++k) {
    std::size_t position = k * chunk;
    plan.for_each_piece(position, position + chunk, [&](const Piece& piece) {
      ASSERT_EQ(piece.offset, covered.at(piece.tensor));
      ASSERT_GT(piece.count, 0U);
      ASSERT_GE(piece.position, position);
      ASSERT_EQ((piece.position - piece.offset) % alignment, 0U);
      position = piece.position + piece.count;
      ASSERT_LE(position, (k + 1) * chunk);
      covered[piece.tensor] += piece.count;
    });
  }
  EXPECT_EQ(covered, counts);
}

TEST(ChunkPlan, CoversLengthsPast32Bits) {
  constexpr std::size_t k31 = std::size_t{1} << 31;
  expect_each_element_once({5, k31 - 1, k31 + 1, 0, (2 * k31) + 1, 7}, 64, std::size_t{1} << 22);
}

TEST(ChunkPlan, CoversRandomTensorLists) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::size_t> counts(random() % 20);
    for (std::size_t& count : counts) count = random() % (1U << (random() % 12));
    SCOPED_TRACE(seed);
    expect_each_element_once(counts, std::size_t{1} << (random() % 8), 1 + (random() % 700));
  }
}

}  // namespace
}  // namespace hostadam
