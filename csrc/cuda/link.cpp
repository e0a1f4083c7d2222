#include "cuda/link.h"

#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <stdexcept>
#include <string>

namespace hostadam::cuda {
namespace {

/// Fewer copies than this are pieces of large tensors, whose cost per call does not matter.
constexpr std::size_t kFewestToBatch = 5;
/// CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER, which the CUDA 12 header does not name.
constexpr int kCallRequiresNewerDriver = 36;

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

bool is_batching_wanted() {
  const char* value = secure_getenv("HOSTADAM_BATCH_COPIES");
  const auto is_one_of = [value](std::initializer_list<const char*> words) {
    return std::ranges::any_of(words, [&](auto word) { return strcasecmp(value, word) == 0; });
  };
  if (value == nullptr || is_one_of({"", "1", "true", "yes", "on"})) return true;
  if (is_one_of({"0", "false", "no", "off"})) return false;
  throw std::invalid_argument("HOSTADAM_BATCH_COPIES must be 0 or 1, but is '" +
                              std::string(value) + "'");
}

/// A batch hands the ring's host addresses to the device as they are. Where the device knows
/// registered memory by other addresses, as under WSL2, that is an illegal access, which ends the
/// context. A single copy translates them.
bool can_batch(const Context& context) {
  return is_batching_wanted() && context.api().copy_batch.unchecked != nullptr &&
         context.attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM) != 0;
}

}  // namespace

Link::Link(int ordinal, std::size_t slots)
    : context_(ordinal), down_(context_), up_(context_), can_batch_(can_batch(context_)) {
  for (std::size_t slot = 0; slot < slots; ++slot) {
    downloaded_.emplace_back(context_);
    uploaded_.emplace_back(context_);
  }
}

const Event& Link::download(std::size_t slot, std::span<const Copy> copies,
                            std::span<const Event* const> after) {
  const Context::Scope scope(context_);
  for (const Event* event : after) context_.api().stream_wait_event(down_.get(), event->get(), 0U);
  enqueue(Direction::ToHost, copies, down_.get());
  context_.api().record_event(downloaded_[slot].get(), down_.get());
  return downloaded_[slot];
}

const Event& Link::upload(std::size_t slot, std::span<const Copy> copies) {
  const Context::Scope scope(context_);
  enqueue(Direction::ToDevice, copies, up_.get());
  context_.api().record_event(uploaded_[slot].get(), up_.get());
  return uploaded_[slot];
}

void Link::drain() const noexcept {
  down_.drain();
  up_.drain();
}

void Link::enqueue(Direction direction, std::span<const Copy> copies, CUstream stream) {
  if (can_batch_ && copies.size() >= kFewestToBatch && try_batch(direction, copies, stream)) return;
  for (const Copy& copy : copies) {
    if (direction == Direction::ToHost) {
      context_.api().copy_to_host(copy.host, address(copy.device), copy.size_bytes, stream);
    } else {
      context_.api().copy_to_device(address(copy.device), copy.host, copy.size_bytes, stream);
    }
  }
}

bool Link::try_batch(Direction direction, std::span<const Copy> copies, CUstream stream) {
  std::vector<CUdeviceptr> sources;
  std::vector<CUdeviceptr> targets;
  std::vector<std::size_t> sizes;
  for (const Copy& copy : copies) {
    sources.push_back(address(copy.device));
    targets.push_back(address(copy.host));
    sizes.push_back(copy.size_bytes);
  }
  if (direction == Direction::ToDevice) sources.swap(targets);

  CUmemcpyAttributes attributes{.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM,
                                .srcLocHint = {},
                                .dstLocHint = {},
                                .flags = 0};
  std::size_t first_copy = 0;
  std::size_t failed_copy = 0;
  const auto& batch = context_.api().copy_batch;
  const CUresult result =
      batch.unchecked(targets.data(), sources.data(), sizes.data(), sizes.size(), &attributes,
                      &first_copy, 1, &failed_copy, stream);
  can_batch_ = result != CUDA_ERROR_NOT_SUPPORTED && result != kCallRequiresNewerDriver;
  if (can_batch_) check(result, batch.symbol);
  return can_batch_;
}

}  // namespace hostadam::cuda
