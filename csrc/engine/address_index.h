#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <utility>
#include <vector>

namespace hostadam {

/// Finds the last job of a step that uses any of a range of memory. Ranges may overlap.
class AddressIndex {
 public:
  struct Range {
    std::uintptr_t start;
    std::uintptr_t end;
    /// Jobs are numbered from 1.
    std::size_t job;
  };

  AddressIndex() = default;
  explicit AddressIndex(std::vector<Range> ranges) : ranges_(std::move(ranges)) {
    std::erase_if(ranges_, [](const Range& range) { return range.start == range.end; });
    std::ranges::sort(ranges_, {}, &Range::start);
    reaches_.reserve(ranges_.size());
    for (const Range& range : ranges_) {
      reaches_.push_back(std::max(range.end, reaches_.empty() ? 0 : reaches_.back()));
    }
  }

  /// Returns 0 if no job uses any of [start, end).
  [[nodiscard]] std::size_t last_job(std::uintptr_t start, std::uintptr_t end) const {
    if (start == end) return 0;
    const auto after = std::ranges::lower_bound(ranges_, end, {}, &Range::start);
    std::size_t job = 0;
    for (auto i = static_cast<std::size_t>(after - ranges_.begin());
         i > 0 && reaches_[i - 1] > start; --i) {
      if (ranges_[i - 1].end > start) job = std::max(job, ranges_[i - 1].job);
    }
    return job;
  }

 private:
  /// They are sorted by their starts.
  std::vector<Range> ranges_;
  /// Element i is the largest end among the ranges up to i.
  std::vector<std::uintptr_t> reaches_;
};

}  // namespace hostadam
