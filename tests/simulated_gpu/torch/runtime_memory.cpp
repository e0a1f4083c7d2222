// The runtime API's allocations and copies. They block where "API synchronization behavior" in
// NVIDIA's runtime reference says that they do.

#include <cstdlib>

#include "runtime_call.h"

using namespace simulated_gpu;

extern "C" {

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return in_context([&](Machine& m, Entry&) {
    *total = m.device_bytes;
    *free = m.device_bytes - m.contexts.at(runtime_device()).allocated_bytes;
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaMalloc(void** devPtr, std::size_t size) {
  return in_context(
      [&](Machine& m, Entry&) { return m.allocate(runtime_device(), size, *devPtr); });
}

cudaError_t cudaFree(void* devPtr) {
  return in_context([&](Machine& m, Entry& entry) {
    if (devPtr == nullptr) return CUDA_SUCCESS;
    const Range* range = m.allocations.containing(devPtr, 1);
    if (range != nullptr) m.finish(entry, range->device);
    return m.free(devPtr);
  });
}

cudaError_t cudaHostRegister(void* ptr, std::size_t size, unsigned /*flags*/) {
  return in_context([&](Machine& m, Entry&) { return m.pin(ptr, size, false); });
}

cudaError_t cudaHostUnregister(void* ptr) {
  return in_context([&](Machine& m, Entry& entry) {
    m.finish(entry, -1);
    return m.unpin(ptr);
  });
}

cudaError_t cudaHostAlloc(void** pHost, std::size_t size, unsigned flags) {
  if (posix_memalign(pHost, getpagesize(), size) != 0) return report(CUDA_ERROR_OUT_OF_MEMORY);
  return cudaHostRegister(*pHost, size, flags);
}

cudaError_t cudaFreeHost(void* ptr) {
  const cudaError_t error = cudaHostUnregister(ptr);
  if (error == cudaSuccess) std::free(ptr);
  return error;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  const Entry entry;
  *attributes = {};
  if (const Range* range = machine().allocations.containing(ptr, 1)) {
    attributes->type = cudaMemoryTypeDevice;
    attributes->device = range->device;
    attributes->devicePointer = const_cast<void*>(ptr);
  } else if (!machine().is_pageable(ptr)) {
    attributes->type = cudaMemoryTypeHost;
    attributes->hostPointer = attributes->devicePointer = const_cast<void*>(ptr);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, std::size_t count, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  return on_runtime_stream(stream, [&](Machine& m, Entry& entry, Stream& copying) {
    const Transfer transfer{.target = dst, .source = src, .size_bytes = count};
    if (!m.is_valid(transfer)) return CUDA_ERROR_INVALID_VALUE;
    m.count(transfer);
    if (m.is_timed()) {
      m.timing_of(copying).copy(entry, copying, {&transfer, 1});
      return CUDA_SUCCESS;
    }
    m.copy(transfer, copying, {}, "cudaMemcpyAsync");
    return m.is_pageable(dst) ? m.synchronize(entry, copying.mark()) : CUDA_SUCCESS;
  });
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int /*dstDevice*/, const void* src, int /*srcDevice*/,
                                std::size_t count, cudaStream_t stream) {
  return cudaMemcpyAsync(dst, src, count, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* dst, const void* src, std::size_t count, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(dst, src, count, kind, nullptr);
  return error != cudaSuccess ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, std::size_t count, cudaStream_t stream) {
  if (count == 0) return cudaSuccess;
  return on_runtime_stream(stream, [&](Machine& m, Entry& entry, Stream& filling) {
    if (m.allocations.containing(devPtr, count) == nullptr) return CUDA_ERROR_INVALID_VALUE;
    if (m.is_timed()) {
      if (count <= kMostExactBytes) fill_device_memory(devPtr, value, count);
      m.timing_of(filling).launch(entry, filling, 0, static_cast<double>(count));
      return CUDA_SUCCESS;
    }
    filling.begin(m.host.on(filling));
    m.detector.access(filling, Use::Write, devPtr, count, "cudaMemsetAsync");
    filling.defer([=] { fill_device_memory(devPtr, value, count); });
    return CUDA_SUCCESS;
  });
}
}
