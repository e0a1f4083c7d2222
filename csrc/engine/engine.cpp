#include "hostadam/engine.h"

#include <exception>
#include <utility>

#include "engine/pipeline.h"
#include "engine/stopwatch.h"
#include "engine/work_list.h"
#include "host/thread_team.h"
#include "hostadam/errors.h"

namespace hostadam {
namespace {

/// A gradient is summed in pieces of this size from its own start, and the pieces in order.
constexpr std::size_t kSumElements = 65536;

/// Spreads the plan's pieces over the team, cutting only at multiples of `grain`.
template <class Visit>
void in_parallel(ThreadTeam& team, const ChunkPlan& plan, std::size_t grain, const Visit& visit) {
  team.for_ranges(chunks_in(plan.length(), grain), [&](std::size_t first, std::size_t last) {
    plan.for_each_piece(first * grain, last * grain, visit);
  });
}

}  // namespace

struct Engine::Parts {
  explicit Parts(const EngineConfig& config)
      : team(config.num_threads, config.cpus), pipeline(kernel, team, config) {}

  void update_in_place(const WorkList& list) {
    in_parallel(team, list.plan, kGrainElements, [&](const Piece& piece) {
      const Job& job = list.jobs[piece.tensor];
      kernel.update(job.tensor->spans.slice(piece.offset, piece.count), job.coefficients);
    });
  }

  Kernel kernel;
  ThreadTeam team;
  Pipeline pipeline;
  std::vector<std::string> warnings;
};

Engine::Engine(const EngineConfig& config) : parts_(std::make_unique<Parts>(config)) {}

Engine::~Engine() = default;

StepSeconds Engine::step(std::span<const TensorUpdate> tensors, double grad_multiplier) {
  const std::vector<Round> rounds = plan_rounds(tensors, grad_multiplier);
  StepSeconds seconds;
  bool wrote = false;
  try {
    for (const Round& round : rounds) {
      // CUDA goes first: it is what can fail, and most failures come before its first write.
      parts_->pipeline.run(round, wrote, seconds, parts_->warnings);
      wrote = true;
      Stopwatch watch;
      if (round.contains(Location::kHost)) parts_->update_in_place(round.at(Location::kHost));
      seconds.update += watch.lap();
    }
  } catch (const std::exception& error) {
    if (!wrote) throw;
    throw PartialStep(std::string("the step failed with only some tensors updated: ") +
                      error.what());
  }
  return seconds;
}

std::vector<double> Engine::sums_of_squares(std::span<const HostGradient> gradients) {
  ChunkPlan plan(kSumElements);
  for (const HostGradient& gradient : gradients) plan.append(gradient.count);

  struct Partial {
    std::size_t tensor;
    double sum;
  };
  std::vector<Partial> partials(chunks_in(plan.length(), kSumElements));
  in_parallel(parts_->team, plan, kSumElements, [&](const Piece& piece) {
    const HostGradient& gradient = gradients[piece.tensor];
    for (std::size_t done = 0; done < piece.count; done += kSumElements) {
      const auto* data = static_cast<const std::byte*>(gradient.data) +
                         ((piece.offset + done) * element_bytes(gradient.dtype));
      const std::size_t count = std::min(kSumElements, piece.count - done);
      partials[(piece.position + done) / kSumElements] = {
          .tensor = piece.tensor,
          .sum = parts_->kernel.sum_of_squares(data, gradient.dtype, count)};
    }
  });

  std::vector<double> sums(gradients.size());
  for (const Partial& partial : partials) sums[partial.tensor] += partial.sum;
  return sums;
}

void Engine::first_touch(std::span<const std::span<std::byte>> blocks) {
  ChunkPlan plan(1);
  for (const auto& block : blocks) plan.append(block.size());
  const std::size_t page = page_bytes();
  in_parallel(parts_->team, plan, kHugePageBytes, [&](const Piece& piece) {
    // A write, because a read would only map the shared page of zeros.
    std::byte* start = blocks[piece.tensor].data() + piece.offset;
    for (std::size_t done = 0; done < piece.count; done += page) start[done] = std::byte{0};
  });
}

std::vector<std::string> Engine::take_warnings() { return std::exchange(parts_->warnings, {}); }

std::size_t Engine::staging_bytes() const { return parts_->pipeline.staging_bytes(); }

int Engine::num_threads() const { return parts_->team.size(); }

std::string_view Engine::isa() const { return parts_->kernel.isa(); }

void notify_exit() { cuda::stop_cleaning_up(); }

}  // namespace hostadam
