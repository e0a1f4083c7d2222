#include "engine/pipeline.h"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "engine/stopwatch.h"

namespace hostadam {
namespace {

constexpr std::size_t kSlots = cuda::StagingRing::kSlots;
/// The first download and the last upload overlap nothing, so even a small model is cut this fine,
constexpr std::size_t kTargetChunks = 32;
/// unless a chunk would then be cheaper than the driver calls that move it.
constexpr std::size_t kFewestChunkElements = std::size_t{1} << 17;
constexpr std::size_t kFewestSlotBytes = kCutElements * 2 * sizeof(float);

/// A slot holds a chunk's weights, then its gradients, each at the widest dtype of the work list.
struct SlotLayout {
  SlotLayout(const WorkList& list, std::size_t slot_bytes) {
    for (const Job& job : list.jobs) {
      weight_bytes = std::max(weight_bytes, element_bytes(job.tensor->spans.weight_dtype));
      grad_bytes = std::max(grad_bytes, element_bytes(job.tensor->spans.grad_dtype));
    }
    const std::size_t wanted = std::max(list.plan.length() / kTargetChunks, kFewestChunkElements);
    elements = std::min(wanted, slot_bytes / (weight_bytes + grad_bytes));
    elements -= elements % kCutElements;
  }

  std::size_t weight_bytes = 1;
  std::size_t grad_bytes = 1;
  std::size_t elements = 0;
};

}  // namespace

struct Pipeline::Chunk {
  /// A piece, and where its weights and gradients lie in the slot.
  struct Staged {
    const Job& job;
    Spans on_device;
    std::byte* weight;
    std::byte* grad;
  };

  /// Visits what lies in [first, last) of this chunk.
  template <class Visit>
  void for_each_staged(std::size_t first, std::size_t last, const Visit& visit) const {
    const std::size_t end = begin + std::min(last, layout.elements);
    list->plan.for_each_piece(begin + first, end, [&](const Piece& piece) {
      const Job& job = list->jobs[piece.tensor];
      const Spans& spans = job.tensor->spans;
      // The tensor's part of the slot starts at the widest dtype's spacing and runs on at its own.
      const std::size_t start = std::max(piece.position - piece.offset, begin);
      const auto place = [&](std::size_t spacing, DType dtype) {
        return ((start - begin) * spacing) + ((piece.position - start) * element_bytes(dtype));
      };
      std::byte* grads = slot + (layout.elements * layout.weight_bytes);
      visit(Staged{.job = job,
                   .on_device = spans.slice(piece.offset, piece.count),
                   .weight = slot + place(layout.weight_bytes, spans.weight_dtype),
                   .grad = grads + place(layout.grad_bytes, spans.grad_dtype)});
    });
  }

  [[nodiscard]] std::vector<cuda::Copy> copies(bool with_grads) const {
    std::vector<cuda::Copy> result;
    for_each_staged(0, layout.elements, [&](const Staged& staged) {
      const Spans& spans = staged.on_device;
      const auto add = [&](std::byte* host, const void* device, DType dtype) {
        result.push_back(
            {.host = host, .device = device, .size_bytes = spans.count * element_bytes(dtype)});
      };
      add(staged.weight, spans.weight, spans.weight_dtype);
      if (with_grads) add(staged.grad, spans.grad, spans.grad_dtype);
    });
    return result;
  }

  void update(const Kernel& kernel, std::size_t first, std::size_t last) const {
    for_each_staged(first, last, [&](const Staged& staged) {
      Spans spans = staged.on_device;
      spans.weight = staged.weight;
      spans.grad = staged.grad;
      kernel.update(spans, staged.job.coefficients);
    });
  }

  cuda::Link* link;
  const WorkList* list;
  SlotLayout layout;
  std::size_t begin;
  std::byte* slot = nullptr;
  const cuda::Event* downloaded = nullptr;
  const cuda::Event* uploaded = nullptr;
};

Pipeline::Pipeline(const Kernel& kernel, ThreadTeam& team, const EngineConfig& config)
    : kernel_(kernel), team_(team), slot_bytes_(config.slot_bytes), numa_node_(config.numa_node) {
  if (slot_bytes_ < kFewestSlotBytes) {
    throw std::invalid_argument("slot_bytes must be at least " + std::to_string(kFewestSlotBytes) +
                                ", but is " + std::to_string(slot_bytes_));
  }
}

void Pipeline::run(const Round& round, bool& wrote, StepSeconds& seconds,
                   std::vector<std::string>& warnings) {
  std::vector<Chunk> chunks = cut_into_chunks(round, warnings);
  if (chunks.empty()) return;
  try {
    stream_chunks(chunks, wrote, seconds);
  } catch (...) {
    for (const auto& [device, link] : links_) link.drain();
    throw;
  }
}

cuda::Link& Pipeline::open_link(int device, std::vector<std::string>& warnings) {
  cuda::Link& link = links_.try_emplace(device, device, kSlots).first->second;
  if (!ring_) ring_.emplace(link.context(), slot_bytes_, numa_node_, warnings);
  return link;
}

std::vector<Pipeline::Chunk> Pipeline::cut_into_chunks(const Round& round,
                                                       std::vector<std::string>& warnings) {
  std::vector<Chunk> chunks;
  for (const auto& [device, list] : round) {
    if (device == Location::kHost) continue;
    cuda::Link& link = open_link(device, warnings);
    std::set<void*> producers;
    for (const Job& job : list.jobs) producers.insert(job.tensor->location.stream);
    for (void* stream : producers) link.follow(static_cast<CUstream>(stream));

    const SlotLayout layout(list, slot_bytes_);
    for (std::size_t begin = 0; begin < list.plan.length(); begin += layout.elements) {
      chunks.push_back({.link = &link, .list = &list, .layout = layout, .begin = begin});
    }
  }
  // Devices take turns, so that all their links are busy.
  std::ranges::sort(chunks, {}, &Chunk::begin);
  return chunks;
}

void Pipeline::stream_chunks(std::vector<Chunk>& chunks, bool& wrote, StepSeconds& seconds) {
  Stopwatch watch;
  const auto download = [&](std::size_t k) {
    if (k >= chunks.size()) return;
    Chunk& chunk = chunks[k];
    chunk.slot = ring_->slot(k % kSlots);  // NOLINT(bugprone-unchecked-optional-access)
    const cuda::Event* previous = k >= kSlots ? chunks[k - kSlots].uploaded : nullptr;
    chunk.downloaded = &chunk.link->download(k % kSlots, chunk.copies(true), previous);
  };
  const auto upload = [&](std::size_t k) {
    chunks[k].uploaded = &chunks[k].link->upload(k % kSlots, chunks[k].copies(false));
  };

  for (std::size_t k = 0; k < kSlots; ++k) download(k);
  for (std::size_t k = 0; k < chunks.size(); ++k) {
    const Chunk& chunk = chunks[k];
    chunk.downloaded->synchronize();
    (k == 0 ? seconds.waiting : seconds.copy_in) += watch.lap();
    wrote = true;
    // One thread recycles the previous slot while the others begin on this one.
    const auto recycle = [&] {
      if (k == 0) return;
      upload(k - 1);
      download(k - 1 + kSlots);
    };
    const std::size_t elements =
        std::min(chunk.layout.elements, chunk.list->plan.length() - chunk.begin);
    team_.for_ranges_after(recycle, chunks_in(elements, kGrainElements),
                           [&](std::size_t first, std::size_t last) {
                             chunk.update(kernel_, first * kGrainElements, last * kGrainElements);
                           });
    seconds.update += watch.lap();
  }
  upload(chunks.size() - 1);

  // Each earlier upload has been waited for by the download that reused its slot.
  for (std::size_t k = chunks.size() - std::min(kSlots, chunks.size()); k < chunks.size(); ++k) {
    chunks[k].uploaded->synchronize();
  }
  seconds.copy_out += watch.lap();
}

}  // namespace hostadam
