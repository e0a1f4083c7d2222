#include "engine/pipeline.h"

#include <algorithm>
#include <map>
#include <optional>
#include <stdexcept>
#include <utility>

#include "cuda/staging_ring.h"
#include "engine/stopwatch.h"
#include "host/process_wide.h"

namespace hostadam {
namespace {

constexpr std::size_t kFewestSlotBytes = kCutElements * 2 * sizeof(float);

/// A slot holds a chunk's weights, then its gradients, each at the widest dtype that has to cross.
struct SlotLayout {
  SlotLayout(const WorkList& list, std::size_t slot_bytes) {
    for (const Job* job : list.jobs) {
      const Spans& spans = job->tensor.spans;
      if (job->reads_weight() || job->writes_weight()) {
        weight_bytes = std::max(weight_bytes, element_bytes(job->device_weight_dtype()));
      }
      if (job->reads_grad()) grad_bytes = std::max(grad_bytes, element_bytes(spans.grad_dtype));
    }
    const std::size_t room = slot_bytes / std::max<std::size_t>(weight_bytes + grad_bytes, 1);
    // A chunk that is smaller than a block has only one thread.
    const std::size_t multiple = room < kSumBlockElements ? kCutElements : kSumBlockElements;
    elements = std::min(list.chunk_elements(), room - (room % multiple));
  }

  std::size_t weight_bytes = 0;
  std::size_t grad_bytes = 0;
  std::size_t elements = 0;
};

}  // namespace

struct Pipeline::Staging {
  Staging(std::size_t bytes, int node) : slot_bytes(bytes), numa_node(node) {}

  std::size_t slot_bytes;
  int numa_node;
  /// A pipeline holds this for as long as it has copies in flight.
  std::mutex in_use;
  std::map<int, cuda::Link> links;
  /// The ring comes after the links, because it is pinned within the context of one of them.
  std::optional<cuda::StagingRing> ring;
};

struct Pipeline::Chunk {
  /// A piece, and where its weights and gradients lie in the slot.
  struct Staged {
    const Job& job;
    std::size_t offset;
    Spans on_device;
    std::byte* weight;
    std::byte* grad;
  };

  /// Visits what lies in [first, last) of this chunk.
  template <class Visit>
  void for_each_staged(std::size_t first, std::size_t last, const Visit& visit) const {
    const std::size_t end = begin + std::min(last, layout.elements);
    list->plan.for_each_piece(begin + first, end, [&](const Piece& piece) {
      const Job& job = *list->jobs[piece.tensor];
      const Spans& spans = job.tensor.spans;
      // The tensor's part of the slot starts at the widest dtype's spacing and runs on at its own.
      const std::size_t start = std::max(piece.position - piece.offset, begin);
      const auto place = [&](std::size_t spacing, DType dtype) {
        const std::size_t width = std::min(element_bytes(dtype), spacing);
        return ((start - begin) * spacing) + ((piece.position - start) * width);
      };
      std::byte* grads = slot + (layout.elements * layout.weight_bytes);
      visit(Staged{.job = job,
                   .offset = piece.offset,
                   .on_device = spans.slice(piece.offset, piece.count),
                   .weight = slot + place(layout.weight_bytes, job.device_weight_dtype()),
                   .grad = grads + place(layout.grad_bytes, spans.grad_dtype)});
    });
  }

  [[nodiscard]] std::vector<cuda::Copy> copies(bool down) const {
    std::vector<cuda::Copy> result;
    for_each_staged(0, layout.elements, [&](const Staged& staged) {
      const Spans& spans = staged.on_device;
      const auto add = [&](std::byte* host, const void* device, DType dtype) {
        result.push_back(
            {.host = host, .device = device, .size_bytes = spans.count * element_bytes(dtype)});
      };
      if (down ? staged.job.reads_weight() : staged.job.writes_weight()) {
        add(staged.weight, staged.job.has_copy() ? spans.copy : spans.weight,
            staged.job.device_weight_dtype());
      }
      if (down && staged.job.reads_grad()) add(staged.grad, spans.grad, spans.grad_dtype);
    });
    return result;
  }

  void update(const Kernel& kernel, std::size_t first, std::size_t last) const {
    for_each_staged(first, last, [&](const Staged& staged) {
      Spans spans = staged.on_device;
      if (staged.job.has_copy()) {
        spans.copy = staged.weight;
      } else {
        spans.weight = staged.weight;
        spans.grad = staged.grad;
      }
      staged.job.perform(kernel, spans, staged.offset);
    });
  }

  /// The fences that no earlier chunk has waited for.
  [[nodiscard]] std::vector<const cuda::Event*> new_fences() const {
    std::vector<const cuda::Event*> events;
    list->plan.for_each_piece(begin, begin + layout.elements, [&](const Piece& piece) {
      const auto& fence = list->jobs[piece.tensor]->ready;
      const bool repeated = piece.tensor > 0 && list->jobs[piece.tensor - 1]->ready == fence;
      if (piece.offset == 0 && !repeated) events.push_back(&fence->event());
    });
    return events;
  }

  cuda::Link* link;
  const WorkList* list;
  SlotLayout layout;
  std::size_t begin;
  std::byte* slot = nullptr;
  const cuda::Event* downloaded = nullptr;
  const cuda::Event* uploaded = nullptr;
};

Pipeline::Pipeline(const Kernel& kernel, const EngineConfig& config)
    : kernel_(kernel), slot_bytes_(config.slot_bytes), numa_node_(config.numa_node) {
  if (slot_bytes_ < kFewestSlotBytes) {
    throw std::invalid_argument("slot_bytes must be at least " + std::to_string(kFewestSlotBytes) +
                                ", but is " + std::to_string(slot_bytes_));
  }
}

void Pipeline::run(const Round& round, ThreadTeam& team, const OnFinished& on_finished, bool& wrote,
                   StepSeconds& seconds) {
  if (round.size() == round.count(Location::kHost)) return;
  if (!staging_) staging_ = process_wide<Staging>(slot_bytes_, numa_node_);
  const std::scoped_lock turn(staging_->in_use);
  std::vector<Chunk> chunks = cut_into_chunks(round);
  if (chunks.empty()) return;
  try {
    stream_chunks(chunks, team, on_finished, wrote, seconds);
  } catch (...) {
    for (const auto& [device, link] : staging_->links) link.drain();
    throw;
  }
}

std::vector<std::string> Pipeline::take_warnings() {
  const std::scoped_lock lock(report_mutex_);
  return std::exchange(warnings_, {});
}

std::size_t Pipeline::staging_bytes() const {
  const std::scoped_lock lock(report_mutex_);
  return staging_bytes_;
}

cuda::Link& Pipeline::open_link(int device) {
  auto& [slot_bytes, numa_node, in_use, links, ring] = *staging_;
  cuda::Link& link = links.try_emplace(device, device, kRingSlots).first->second;
  const std::scoped_lock lock(report_mutex_);
  if (!ring) ring.emplace(link.context(), slot_bytes, numa_node, warnings_);
  staging_bytes_ = ring->size_bytes();
  return link;
}

std::vector<Pipeline::Chunk> Pipeline::cut_into_chunks(const Round& round) {
  std::vector<Chunk> chunks;
  for (const auto& [device, list] : round) {
    if (device == Location::kHost) continue;
    cuda::Link& link = open_link(device);
    const SlotLayout layout(list, slot_bytes_);
    for (std::size_t begin = 0; begin < list.plan.length(); begin += layout.elements) {
      chunks.push_back({.link = &link, .list = &list, .layout = layout, .begin = begin});
    }
  }
  // Devices take turns, so that all their links are busy.
  std::ranges::sort(chunks, {}, &Chunk::begin);
  return chunks;
}

void Pipeline::stream_chunks(std::vector<Chunk>& chunks, ThreadTeam& team,
                             const OnFinished& on_finished, bool& wrote, StepSeconds& seconds) {
  Stopwatch watch;
  const auto download = [&](std::size_t k) {
    if (k >= chunks.size()) return;
    Chunk& chunk = chunks[k];
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): open_link() has made the ring
    chunk.slot = staging_->ring->slot(k % kRingSlots);
    std::vector<const cuda::Event*> after = chunk.new_fences();
    if (k >= kRingSlots) after.push_back(chunks[k - kRingSlots].uploaded);
    chunk.downloaded = &chunk.link->download(k % kRingSlots, chunk.copies(true), after);
  };
  const auto upload = [&](std::size_t k) {
    chunks[k].uploaded = &chunks[k].link->upload(k % kRingSlots, chunks[k].copies(false));
  };

  std::size_t finished = 0;
  const auto finish_one = [&] {
    const Chunk& chunk = chunks[finished++];
    report_finished(*chunk.list, chunk.begin, chunk.begin + chunk.layout.elements, on_finished);
  };
  // A download has waited for the upload that last used its slot.
  const auto has_arrived = [&](std::size_t k, std::size_t downloaded) {
    return k + kRingSlots <= downloaded || (on_finished && chunks[k].uploaded->has_passed());
  };

  for (std::size_t k = 0; k < kRingSlots; ++k) download(k);
  for (std::size_t k = 0; k < chunks.size(); ++k) {
    const Chunk& chunk = chunks[k];
    chunk.downloaded->synchronize();
    (k == 0 ? seconds.waiting : seconds.copy_in) += watch.lap();
    wrote = true;
    // One thread recycles the previous slot while the others begin on this one.
    const auto recycle = [&] {
      if (k == 0) return;
      upload(k - 1);
      download(k - 1 + kRingSlots);
    };
    const std::size_t elements =
        std::min(chunk.layout.elements, chunk.list->plan.length() - chunk.begin);
    team.for_ranges_after(recycle, chunks_in(elements, kGrainElements),
                          [&](std::size_t first, std::size_t last) {
                            chunk.update(kernel_, first * kGrainElements, last * kGrainElements);
                          });
    while (finished < k && has_arrived(finished, k)) finish_one();
    seconds.update += watch.lap();
  }
  upload(chunks.size() - 1);

  while (finished < chunks.size()) {
    chunks[finished].uploaded->synchronize();
    finish_one();
  }
  seconds.copy_out += watch.lap();
}

}  // namespace hostadam
