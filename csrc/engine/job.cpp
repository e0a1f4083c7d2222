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
  const Parked& parked = tensor.parked;
  if (spans.count == 0) return;
  const bool is_plain = tensor.action == Action::Update && parked.data == nullptr;
  const bool is_on_host = tensor.location.device == Location::kHost || spans.copy != nullptr;
  require((is_plain && is_on_host) ||
              (spans.copy == nullptr && spans.new_weight == nullptr && !spans.clear_grad),
          "copy, new_weight and clear_grad are for plain updates of tensors on the host");
  if (!tensor.weight_layout.empty()) {
    require(is_plain && tensor.location.device == Location::kHost && spans.new_weight == nullptr,
            "weight_layout is for plain updates of tensors on the host, without new_weight");
    require(is_layout_of(tensor.weight_layout, spans.count),
            "weight_layout must hold `count` elements, by rising stride and without overlap");
  }
  require(is_plain || parked.data != nullptr, "this action needs a parked array");

  if (tensor.action == Action::Park) {
    require(spans.grad != nullptr, "there is no gradient to park");
  } else if (tensor.action == Action::Deliver) {
    require(spans.weight != nullptr, "there is no weight to deliver to");
  } else {
    if (tensor.action == Action::Update && !is_plain) spans.grad = parked.data;
    spans.validate();
  }
  require(tensor.action != Action::UpdateEarly || parked.dtype == DType::Float32 ||
              parked.dtype == spans.weight_dtype,
          "the parked array's dtype cannot hold the weight");
}

/// Parks a piece, and does the rest of the job on each block of it while that is in the cache.
void park(const Kernel& kernel, const Job& job, const Spans& piece, std::size_t offset) {
  const Parked& place = job.tensor.parked;
  const bool is_early = job.tensor.action == Action::UpdateEarly;
  const bool widens = is_early && place.dtype != piece.weight_dtype;
  const bool in_blocks = job.wants_sum() || widens || (is_early && place.accumulate);
  alignas(64) std::array<std::uint16_t, kSumBlockElements> narrow;
  for (std::size_t done = 0; done < piece.count;) {
    const std::size_t room = kSumBlockElements - ((offset + done) % kSumBlockElements);
    Spans run = piece.slice(done, in_blocks ? std::min(room, piece.count - done) : piece.count);
    void* target =
        static_cast<std::byte*>(place.data) + ((offset + done) * element_bytes(place.dtype));
    double* sum = job.wants_sum() ? &job.block_sums[(offset + done) / kSumBlockElements] : nullptr;
    const bool rounds = place.dtype != run.grad_dtype && place.dtype != DType::Float32;
    if (!is_early || place.accumulate || rounds) {
      kernel.transfer({run.count, target, place.dtype, run.grad, run.grad_dtype, place.accumulate,
                       place.noise_key, run.position, sum});
      run.grad = target;
      run.grad_dtype = place.dtype;
    } else if (sum != nullptr) {
      *sum += kernel.sum_of_squares(run.grad, run.grad_dtype, run.count);
    }
    if (is_early) {
      run.new_weight = widens ? narrow.data() : target;
      kernel.update(run, job.coefficients);
    }
    if (widens) kernel.transfer({run.count, target, place.dtype, narrow.data(), run.weight_dtype});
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
  const Parked& place = tensor.parked;
  const auto parked = [&] {
    return static_cast<std::byte*>(place.data) + (offset * element_bytes(place.dtype));
  };

  switch (tensor.action) {
    case Action::Update:
      if (place.data != nullptr) {
        piece.grad = parked();
        piece.grad_dtype = place.dtype;
      }
      if (tensor.weight_layout.empty()) {
        kernel.update(piece, coefficients);
      } else if (piece.weight_dtype == DType::Float32) {
        update_strided<4>(kernel, *this, piece, offset);
      } else {
        update_strided<2>(kernel, *this, piece, offset);
      }
      break;
    case Action::Park:
    case Action::UpdateEarly:
      park(kernel, *this, piece, offset);
      break;
    case Action::Deliver:
      kernel.transfer({piece.count, piece.weight, piece.weight_dtype, parked(), place.dtype});
      break;
  }
}

void Job::report_sum() const {
  *tensor.parked.sum_of_squares = std::accumulate(block_sums.begin(), block_sums.end(), 0.0);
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
