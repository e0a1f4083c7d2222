#include "engine/work_list.h"

#include <algorithm>
#include <cstdint>

#include "engine/strided.h"

namespace hostadam {
namespace {

struct Range {
  std::uintptr_t start;
  std::uintptr_t end;
  std::size_t tensor;
};

/// Arrays that overlap, directly or through others, get successive rounds in the caller's order.
/// Host and device addresses never collide, since CUDA keeps one address space for both.
std::vector<std::size_t> round_numbers(std::span<const Job> jobs) {
  std::vector<Range> ranges;
  ranges.reserve(jobs.size());
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const TensorUpdate& tensor = jobs[i].tensor;
    const bool offloads = jobs[i].offloads();
    const auto start =
        reinterpret_cast<std::uintptr_t>(offloads ? tensor.offloaded.data : tensor.spans.weight);
    if (tensor.spans.count == 0) continue;
    const std::size_t extent =
        tensor.weight_layout.empty() ? tensor.spans.count : extent_of(tensor.weight_layout);
    const std::size_t size =
        extent * element_bytes(offloads ? tensor.offloaded.dtype : tensor.spans.weight_dtype);
    ranges.push_back({.start = start, .end = start + size, .tensor = i});
  }
  std::ranges::sort(ranges, {}, &Range::start);

  std::vector<std::size_t> rounds(jobs.size());
  for (auto first = ranges.begin(); first != ranges.end();) {
    auto last = first + 1;
    for (std::uintptr_t end = first->end; last != ranges.end() && last->start < end; ++last) {
      end = std::max(end, last->end);
    }
    std::ranges::sort(first, last, {}, &Range::tensor);
    for (std::size_t round = 0; first != last; ++first) rounds[first->tensor] = round++;
  }
  return rounds;
}

}  // namespace

std::size_t WorkList::chunk_elements() const {
  // The first download and the last upload overlap nothing, so even a small model is cut this fine,
  constexpr std::size_t kTargetChunks = 32;
  // unless a chunk would then be cheaper than the driver calls that move it.
  constexpr std::size_t kFewestElements = std::size_t{1} << 17;
  constexpr std::size_t kMostElements = std::size_t{1} << 22;
  return round_up(std::clamp(plan.length() / kTargetChunks, kFewestElements, kMostElements),
                  kSumBlockElements);
}

std::vector<Round> plan_rounds(std::span<const Job> jobs) {
  const std::vector<std::size_t> numbers = round_numbers(jobs);
  std::vector<Round> rounds;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    const TensorUpdate& tensor = jobs[i].tensor;
    if (tensor.spans.count == 0) continue;
    rounds.resize(std::max(rounds.size(), numbers[i] + 1));
    WorkList& list = rounds[numbers[i]][tensor.location.device];
    list.jobs.push_back(&jobs[i]);
    if (jobs[i].wants_sum()) {
      list.plan.append_in_blocks(tensor.spans.count, kSumBlockElements);
    } else {
      list.plan.append(tensor.spans.count);
    }
  }
  return rounds;
}

void report_finished(const WorkList& list, std::size_t begin, std::size_t end,
                     const OnFinished& on_finished) {
  if (!on_finished) return;
  list.plan.for_each_piece(begin, end, [&](const Piece& piece) {
    const Job& job = *list.jobs[piece.tensor];
    if (piece.offset + piece.count == job.tensor.spans.count) on_finished(job);
  });
}

}  // namespace hostadam
