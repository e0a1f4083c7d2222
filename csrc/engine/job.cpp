#include "engine/job.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "engine/chunk_plan.h"
#include "engine/strided.h"

namespace hostadam {
namespace {

/// A non-contiguous weight is gathered, updated and scattered in runs this long, within L1.
constexpr std::size_t kGatherElements = 512;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

void validate(const TensorUpdate& tensor) {
  Spans spans = tensor.spans;
  const Offloaded& offloaded = tensor.offloaded;
  if (spans.count == 0) return;
  const bool is_plain = tensor.action == Action::Update && offloaded.data == nullptr;
  const bool is_on_host = tensor.location.device == Location::kHost || spans.copy != nullptr;
  require((is_plain && is_on_host) || (spans.copy == nullptr && !spans.clear_grad),
          "copy and clear_grad are for plain updates of tensors on the host");
  if (!tensor.weight_layout.empty()) {
    require(is_plain && tensor.location.device == Location::kHost,
            "weight_layout is for plain updates of tensors on the host");
    require(is_layout_of(tensor.weight_layout, spans.count),
            "weight_layout must hold `count` elements, by rising stride and without overlap");
  }

  if (tensor.action == Action::Offload) {
    require(spans.grad != nullptr && offloaded.data != nullptr,
            "Action::Offload needs a gradient and a host array for it");
    return;
  }
  if (!is_plain) spans.grad = offloaded.data;
  spans.validate();
}

/// Adds a piece of a gradient to its host array, and sums each block's squares in the same pass.
void offload(const Kernel& kernel, const Job& job, const Spans& piece, std::size_t offset) {
  const Offloaded& place = job.tensor.offloaded;
  for (std::size_t done = 0; done < piece.count;) {
    const std::size_t left = piece.count - done;
    const std::size_t room = kSumBlockElements - ((offset + done) % kSumBlockElements);
    const Spans run = piece.slice(done, job.wants_sum() ? std::min(room, left) : left);
    void* target =
        static_cast<std::byte*>(place.data) + ((offset + done) * element_bytes(place.dtype));
    double* sum = job.wants_sum() ? &job.block_sums[(offset + done) / kSumBlockElements] : nullptr;
    kernel.transfer({run.count, target, place.dtype, run.grad, run.grad_dtype, place.accumulate,
                     place.noise_key, run.position, sum});
    done += run.count;
  }
}

template <std::size_t width>
void update_strided(const Kernel& kernel, const Job& job, const Spans& piece, std::size_t offset) {
  const std::span<const Dimension> layout = job.tensor.weight_layout;
  const std::size_t stride = layout.front().stride;
  auto* const weight = static_cast<std::byte*>(job.tensor.spans.weight);
  alignas(64) std::array<std::byte, kGatherElements * width> dense;
  const auto gather = [&](std::size_t address, std::size_t done, std::size_t length) {
    copy_row<width>(&dense[done * width], 1, weight + (address * width), stride, length);
  };
  const auto scatter = [&](std::size_t address, std::size_t done, std::size_t length) {
    copy_row<width>(weight + (address * width), stride, &dense[done * width], 1, length);
  };
  for (std::size_t done = 0; done < piece.count; done += kGatherElements) {
    Spans run = piece.slice(done, std::min(kGatherElements, piece.count - done));
    run.weight = dense.data();
    for_each_row(layout, offset + done, run.count, gather);
    kernel.update(run, job.coefficients);
    for_each_row(layout, offset + done, run.count, scatter);
  }
}

}  // namespace

void Job::perform(const Kernel& kernel, Spans piece, std::size_t offset) const {
  if (offloads()) {
    offload(kernel, *this, piece, offset);
    return;
  }
  if (const Offloaded& place = tensor.offloaded; place.data != nullptr) {
    piece.grad = static_cast<std::byte*>(place.data) + (offset * element_bytes(place.dtype));
    piece.grad_dtype = place.dtype;
  }
  if (tensor.weight_layout.empty()) {
    kernel.update(piece, coefficients);
  } else if (piece.weight_dtype == DType::Float32) {
    update_strided<4>(kernel, *this, piece, offset);
  } else {
    update_strided<2>(kernel, *this, piece, offset);
  }
}

void Job::report_sum() const {
  *tensor.offloaded.sum_of_squares = std::accumulate(block_sums.begin(), block_sums.end(), 0.0);
}

std::vector<Job> make_jobs(std::span<const TensorUpdate> tensors, double grad_multiplier) {
  std::vector<Job> jobs;
  jobs.reserve(tensors.size());
  std::map<std::pair<int, void*>, std::shared_ptr<const cuda::Fence>> fences;
  Coefficients coefficients{};
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorUpdate& tensor = tensors[i];
    try {
      validate(tensor);
      // Neighbours nearly always agree, and two pow() calls cost as much as a small tensor.
      if (i == 0 || tensor.step != tensors[i - 1].step ||
          tensor.options != tensors[i - 1].options ||
          tensor.grad_multiplier != tensors[i - 1].grad_multiplier) {
        coefficients = Coefficients::at_step(tensor.options, tensor.step,
                                             grad_multiplier * tensor.grad_multiplier);
      }
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument("tensor " + std::to_string(i) + ": " + error.what());
    }
    jobs.push_back({.tensor = tensor, .coefficients = coefficients, .ready = nullptr});
    if (jobs.back().wants_sum()) {
      jobs.back().block_sums.resize(chunks_in(tensor.spans.count, kSumBlockElements));
    }

    const auto [device, stream] = tensor.location;
    if (device == Location::kHost || tensor.spans.count == 0) continue;
    auto& fence = fences[{device, stream}];
    if (!fence) fence = std::make_shared<cuda::Fence>(device, static_cast<CUstream>(stream));
    jobs.back().ready = fence;
  }
  return jobs;
}

}  // namespace hostadam
