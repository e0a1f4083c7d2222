#include "cuda/resources.h"

#include "hostadam/errors.h"

namespace hostadam::cuda {

Context::Context(int ordinal) : api_(driver()) {
  api_.device_get(&device_, ordinal);
  api_.retain_context(&handle_, device_);
}

Context::~Context() {
  if (may_clean_up()) api_.release_context.unchecked(device_);
}

int Context::attribute(CUdevice_attribute which) const {
  int value = 0;
  api_.device_attribute(&value, which, device_);
  return value;
}

Context::Scope::Scope(const Context& context) : api_(driver()) {
  api_.push_context(context.handle_);
}

Context::Scope::~Scope() {
  CUcontext popped = nullptr;
  api_.pop_context.unchecked(&popped);
}

Stream::Stream(const Context& context) : context_(context) {
  const Context::Scope scope(context);
  context.api().create_stream(&handle_, CU_STREAM_NON_BLOCKING);
}

Stream::~Stream() {
  context_.clean_up([this](const Driver& api) { api.destroy_stream.unchecked(handle_); });
}

void Stream::drain() const noexcept {
  context_.clean_up([this](const Driver& api) { api.synchronize_stream.unchecked(handle_); });
}

Event::Event(const Context& context) : context_(context) {
  const Context::Scope scope(context);
  context.api().create_event(&handle_, unsigned{CU_EVENT_BLOCKING_SYNC} | CU_EVENT_DISABLE_TIMING);
}

Event::~Event() {
  context_.clean_up([this](const Driver& api) { api.destroy_event.unchecked(handle_); });
}

void Event::synchronize() const {
  const Context::Scope scope(context_);
  context_.api().synchronize_event(handle_);
}

bool Event::has_passed() const {
  const Context::Scope scope(context_);
  const auto& query = context_.api().query_event;
  const CUresult result = query.unchecked(handle_);
  if (result == CUDA_ERROR_NOT_READY) return false;
  check(result, query.symbol);
  return true;
}

Fence::Fence(int ordinal, CUstream stream) : context_(ordinal), event_(context_) {
  const Context::Scope scope(context_);
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
  context_.api().stream_is_capturing(stream, &capture);
  if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
    throw CudaError("a step runs on the host and cannot be captured in a CUDA graph");
  }
  context_.api().record_event(event_.get(), stream);
}

PinnedRange::PinnedRange(const Context& context, std::span<std::byte> bytes)
    : context_(context), start_(bytes.data()) {
  const Context::Scope scope(context);
  context.api().register_host(start_, bytes.size(), CU_MEMHOSTREGISTER_PORTABLE);
}

PinnedRange::~PinnedRange() {
  context_.clean_up([this](const Driver& api) { api.unregister_host.unchecked(start_); });
}

}  // namespace hostadam::cuda
