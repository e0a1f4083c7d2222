#pragma once

#include <initializer_list>
#include <vector>

#include "hostadam/engine.h"
#include "reference.h"

namespace hostadam::testing {

/// One sample per count, taking the formats in turn.
inline std::vector<Sample> mixed_samples(const std::vector<std::size_t>& counts) {
  const std::vector<Format> formats = every_format();
  std::vector<Sample> samples;
  samples.reserve(counts.size());
  for (std::uint32_t i = 0; i < counts.size(); ++i) {
    samples.emplace_back(formats[(std::size_t{5} * i) % formats.size()], counts[i], i, 3);
  }
  return samples;
}

/// Each tensor gets a step number and a learning rate of its own.
inline std::vector<TensorUpdate> updates_of(std::vector<Sample>& samples) {
  std::vector<TensorUpdate> updates;
  for (Sample& sample : samples) {
    const auto i = std::ssize(updates);
    updates.push_back({.spans = sample.spans(),
                       .options = {.lr = i % 3 == 0 ? 1e-2 : 1e-3},
                       .step = 1 + (i / 2),
                       .location = {}});
  }
  return updates;
}

}  // namespace hostadam::testing
