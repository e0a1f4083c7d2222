#include "hostadam/engine.h"

#include <algorithm>
#include <exception>
#include <functional>

#include "engine/job_queue.h"
#include "engine/pipeline.h"
#include "engine/stopwatch.h"
#include "engine/work_list.h"
#include "host/thread_team.h"
#include "hostadam/errors.h"

namespace hostadam {
namespace {

/// A gradient is summed in pieces of this size from its own start, and the pieces in order.
constexpr std::size_t kSumElements = 65536;

/// Spreads the pieces in [begin, end) of a plan over the team, cutting every `grain` elements.
template <class Visit>
void in_parallel(ThreadTeam& team, const ChunkPlan& plan, std::size_t begin, std::size_t end,
                 std::size_t grain, const Visit& visit) {
  team.for_ranges(chunks_in(end - begin, grain), [&](std::size_t first, std::size_t last) {
    plan.for_each_piece(begin + (first * grain), std::min(begin + (last * grain), end), visit);
  });
}

}  // namespace

StepSeconds& StepSeconds::operator+=(const StepSeconds& other) {
  waiting += other.waiting;
  copy_in += other.copy_in;
  update += other.update;
  copy_out += other.copy_out;
  return *this;
}

struct Engine::Parts {
  explicit Parts(const EngineConfig& config)
      : kernel(config.isa.empty() ? Kernel() : Kernel(config.isa)),
        team(config.num_threads, config.cpus),
        smaller_team(config.background_threads, config.cpus),
        background_team(config.background_threads == 0 ? team : smaller_team),
        pipeline(kernel, config),
        queue(std::bind_front(&Parts::run_in_the_background, this), config.on_progress) {}

  StepSeconds run(ThreadTeam& threads, std::span<const Job> jobs, const OnFinished& listener) {
    const auto finish = [&](const Job& job) {
      if (job.wants_sum()) job.report_sum();
      if (listener) listener(job);
    };
    OnFinished on_finished;
    if (listener || std::ranges::any_of(jobs, &Job::wants_sum)) on_finished = finish;
    for (const Job& job : jobs) {
      if (job.tensor.spans.count == 0) finish(job);
    }

    StepSeconds seconds;
    bool wrote = false;
    try {
      for (const Round& round : plan_rounds(jobs)) {
        // CUDA goes first: it is what can fail, and most failures come before its first write.
        pipeline.run(round, threads, on_finished, wrote, seconds);
        wrote = true;
        Stopwatch watch;
        if (round.contains(Location::kHost))
          run_in_place(threads, round.at(Location::kHost), on_finished);
        seconds.update += watch.lap();
      }
    } catch (const std::exception& error) {
      if (!wrote) throw;
      throw PartialStep(std::string("the step failed with only some tensors updated: ") +
                        error.what());
    }
    return seconds;
  }

  StepSeconds run_in_the_background(std::span<const Job> jobs, const OnFinished& listener) {
    // The thread has inherited its starter's CPUs, which may be just the core that launches the
    // GPU's work.
    background_team.bind_this_thread();
    return run(background_team, jobs, listener);
  }

  void run_in_place(ThreadTeam& threads, const WorkList& list, const OnFinished& on_finished) {
    const std::size_t length = list.plan.length();
    const std::size_t stretch = on_finished ? list.chunk_elements() : length;
    for (std::size_t begin = 0; begin < length; begin += stretch) {
      const std::size_t end = std::min(begin + stretch, length);
      in_parallel(threads, list.plan, begin, end, kGrainElements, [&](const Piece& piece) {
        const Job& job = *list.jobs[piece.tensor];
        job.perform(kernel, job.tensor.spans.slice(piece.offset, piece.count), piece.offset);
      });
      report_finished(list, begin, end, on_finished);
    }
  }

  std::vector<double> sums_of_squares(std::span<const HostGradient> gradients) {
    ChunkPlan plan(kSumElements);
    for (const HostGradient& gradient : gradients) plan.append(gradient.count);

    struct Partial {
      std::size_t tensor;
      double sum;
    };
    std::vector<Partial> partials(chunks_in(plan.length(), kSumElements));
    in_parallel(team, plan, 0, plan.length(), kSumElements, [&](const Piece& piece) {
      const HostGradient& gradient = gradients[piece.tensor];
      for (std::size_t done = 0; done < piece.count; done += kSumElements) {
        const auto* data = static_cast<const std::byte*>(gradient.data) +
                           ((piece.offset + done) * element_bytes(gradient.dtype));
        const std::size_t count = std::min(kSumElements, piece.count - done);
        partials[(piece.position + done) / kSumElements] = {
            .tensor = piece.tensor, .sum = kernel.sum_of_squares(data, gradient.dtype, count)};
      }
    });

    std::vector<double> sums(gradients.size());
    for (const Partial& partial : partials) sums[partial.tensor] += partial.sum;
    return sums;
  }

  Kernel kernel;
  ThreadTeam team;
  ThreadTeam smaller_team;
  ThreadTeam& background_team;
  Pipeline pipeline;
  /// Last, so that its thread ends before what that uses.
  JobQueue queue;
};

Engine::Engine(const EngineConfig& config) : parts_(std::make_unique<Parts>(config)) {}

Engine::~Engine() = default;

StepSeconds Engine::step(std::span<const TensorUpdate> tensors, double grad_multiplier) {
  wait(parts_->queue.submitted());
  return parts_->run(parts_->team, make_jobs(tensors, grad_multiplier), {});
}

Ticket Engine::submit(std::span<const TensorUpdate> tensors, double grad_multiplier) {
  return parts_->queue.push(make_jobs(tensors, grad_multiplier));
}

void Engine::wait(Ticket ticket) { parts_->queue.wait(ticket); }

Ticket Engine::finished() const { return parts_->queue.finished(); }

StepSeconds Engine::background_seconds() const { return parts_->queue.seconds(); }

std::vector<double> Engine::sums_of_squares(std::span<const HostGradient> gradients) {
  return parts_->sums_of_squares(gradients);
}

void Engine::first_touch(std::span<const std::span<std::byte>> blocks) {
  ChunkPlan plan(1);
  for (const auto& block : blocks) plan.append(block.size());
  const std::size_t page = page_bytes();
  in_parallel(parts_->team, plan, 0, plan.length(), kHugePageBytes, [&](const Piece& piece) {
    // A write, because a read would only map the shared page of zeros.
    std::byte* start = blocks[piece.tensor].data() + piece.offset;
    for (std::size_t done = 0; done < piece.count; done += page) start[done] = std::byte{0};
  });
}

std::vector<std::string> Engine::take_warnings() { return parts_->pipeline.take_warnings(); }

std::size_t Engine::staging_bytes() const { return parts_->pipeline.staging_bytes(); }

int Engine::num_threads() const { return parts_->team.size(); }

std::string_view Engine::isa() const { return parts_->kernel.isa(); }

void notify_exit() { cuda::stop_cleaning_up(); }

}  // namespace hostadam
