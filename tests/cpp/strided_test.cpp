#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <vector>

#include "hostadam/engine.h"
#include "reference.h"

namespace hostadam::testing {
namespace {

std::size_t address_of(const std::vector<Dimension>& layout, std::size_t i) {
  std::size_t address = 0;
  for (const auto& [size, stride] : layout) {
    address += i % size * stride;
    i /= size;
  }
  return address;
}

/// The sample's weights at their addresses, with a pattern in the gaps.
std::vector<std::byte> spread(const Sample& sample, const std::vector<Dimension>& layout) {
  const std::size_t width = element_bytes(sample.format.weight);
  std::vector<std::byte> bytes((address_of(layout, sample.count - 1) + 1) * width, std::byte{0x5a});
  for (std::size_t i = 0; i < sample.count; ++i) {
    std::memcpy(&bytes[address_of(layout, i) * width], &sample.weight[i * width], width);
  }
  return bytes;
}

TEST(StridedWeight, GetsTheUpdateOfAContiguousOneAndKeepsItsGaps) {
  Engine engine;
  const std::vector<Format> formats = every_format();
  for (std::uint32_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const std::size_t dimensions = 1 + (seed % 4);
    const std::size_t longest = std::vector<std::size_t>{40000, 300, 50, 20}[dimensions - 1];
    std::vector<Dimension> layout;
    std::size_t count = 1;
    for (std::size_t d = 0; d < dimensions; ++d) {
      const std::size_t stride = address_of(layout, count - 1) + 1 + (random() % 3);
      layout.push_back({.size = 1 + (random() % longest), .stride = stride});
      count *= layout.back().size;
    }
    const Sample before(formats[seed % formats.size()], count, seed);
    Sample dense = before;
    TensorUpdate update{.spans = dense.spans(), .options = {}, .location = {}};
    engine.step({&update, 1});
    ASSERT_NO_FATAL_FAILURE(expect_one_step(before, dense, {}, 1));

    Sample strided = before;
    std::vector<std::byte> weight = spread(before, layout);
    update.spans = strided.spans();
    update.spans.weight = weight.data();
    update.weight_layout = layout;
    engine.step({&update, 1});
    ASSERT_TRUE(weight == spread(dense, layout));
    strided.weight = dense.weight;
    ASSERT_TRUE(strided.has_bits_of(dense));
  }
}

TEST(StridedWeight, IsRefusedUnlessItsElementsAreDistinctAndOnTheHost) {
  Engine engine;
  const Sample before({}, 6, 1);
  Sample sample = before;
  const auto step = [&](const std::vector<Dimension>& layout, int device = Location::kHost) {
    const TensorUpdate update{.spans = sample.spans(),
                              .options = {},
                              .location = {.device = device},
                              .weight_layout = layout};
    engine.step({&update, 1});
  };
  EXPECT_THROW(step({{5, 1}}), std::invalid_argument);
  EXPECT_THROW(step({{6, 0}}), std::invalid_argument);
  EXPECT_THROW(step({{3, 1}, {2, 2}}), std::invalid_argument);
  EXPECT_THROW(step({{2, 3}, {3, 1}}), std::invalid_argument);
  EXPECT_THROW(step({{6, 1}}, 0), std::invalid_argument);
  EXPECT_TRUE(sample.has_bits_of(before));
}

}  // namespace
}  // namespace hostadam::testing
