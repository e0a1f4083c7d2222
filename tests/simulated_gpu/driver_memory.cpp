// Allocation, pinning and copies, as NVIDIA's driver API reference describes them.

#include <algorithm>
#include <span>

#include "driver_call.h"

using namespace simulated_gpu;

namespace {

void* pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// How long a stream is busy with a copy, outside the timed mode.
Clock::duration delay_of(Machine& m, const Transfer& transfer) {
  const SimulationConfig& config = m.config;
  const bool to_host = is_on_device(transfer.source);
  const auto bytes = static_cast<double>(transfer.size_bytes);
  const double busy_us =
      config.copy_us + (config.link_gb_per_s > 0 ? bytes / (config.link_gb_per_s * 1e3) : 0.0);
  const double jitter = to_host ? config.download_jitter_us : config.upload_jitter_us;
  return microseconds(busy_us + (jitter * std::uniform_real_distribution()(m.random)));
}

CUresult copy(Machine& m, Entry& entry, std::span<const Transfer> transfers, Stream& stream,
              const char* symbol) {
  const auto is_valid = [&](const Transfer& transfer) {
    return m.is_valid(transfer) && is_on_device(transfer.source) != is_on_device(transfer.target);
  };
  if (!std::ranges::all_of(transfers, is_valid)) return CUDA_ERROR_INVALID_VALUE;
  ++m.counts.copy_calls;
  for (const Transfer& transfer : transfers) m.count(transfer);
  if (m.is_timed()) {
    m.timing_of(stream).copy(entry, stream, transfers);
    return CUDA_SUCCESS;
  }
  bool blocks = false;
  // A batch promises no order, so it gets the less obvious one.
  for (std::size_t i = transfers.size(); i-- > 0;) {
    m.copy(transfers[i], stream, delay_of(m, transfers[i]), symbol);
    blocks |= m.is_pageable(transfers[i].target);
  }
  return blocks ? m.synchronize(entry, stream.mark()) : CUDA_SUCCESS;
}

CUresult copy_one(const char* symbol, const Transfer& transfer, bool to_host, CUstream handle) {
  return on_stream(symbol, handle, [&](Machine& m, Entry& entry, Stream& stream) {
    if (is_on_device(transfer.source) != to_host) return CUDA_ERROR_INVALID_VALUE;
    return copy(m, entry, {&transfer, 1}, stream, symbol);
  });
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* dptr, std::size_t bytesize) {
  return enter(__func__, Needs::Context, [&](Machine& m, Entry&) {
    if (bytesize == 0) return CUDA_ERROR_INVALID_VALUE;
    void* address = nullptr;
    const CUresult result = m.allocate(current_device(), bytesize, address);
    *dptr = reinterpret_cast<CUdeviceptr>(address);
    return result;
  });
}

CUresult cuMemFree(CUdeviceptr dptr) {
  return enter(__func__, Needs::Handle, [&](Machine& m, Entry&) { return m.free(pointer(dptr)); });
}

CUresult cuMemHostRegister(void* p, std::size_t bytesize, unsigned Flags) {
  return enter(__func__, Needs::Context, [&](Machine& m, Entry&) {
    // Memory that is pinned for one context only is not simulated.
    if ((Flags & CU_MEMHOSTREGISTER_PORTABLE) == 0) return CUDA_ERROR_INVALID_VALUE;
    return m.pin(p, bytesize, true);
  });
}

CUresult cuMemHostUnregister(void* p) {
  return enter(__func__, Needs::Context, [&](Machine& m, Entry&) { return m.unpin(p); });
}

CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, std::size_t ByteCount,
                           CUstream hStream) {
  return copy_one(__func__,
                  {.target = dstHost, .source = pointer(srcDevice), .size_bytes = ByteCount}, true,
                  hStream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost, std::size_t ByteCount,
                           CUstream hStream) {
  return copy_one(__func__,
                  {.target = pointer(dstDevice), .source = srcHost, .size_bytes = ByteCount}, false,
                  hStream);
}

// NOLINTBEGIN(readability-non-const-parameter): the signature is cuda.h's
CUresult cuMemcpyBatchAsync(CUdeviceptr* dsts, CUdeviceptr* srcs, std::size_t* sizes,
                            std::size_t count, CUmemcpyAttributes* attrs, std::size_t* attrsIdxs,
                            std::size_t numAttrs, std::size_t* failIdx, CUstream hStream) {
  // NOLINTEND(readability-non-const-parameter)
  const char* symbol = __func__;
  return on_stream(symbol, hStream, [&](Machine& m, Entry& entry, Stream& stream) {
    *failIdx = SIZE_MAX;
    if (m.config.refuse_batches != 0) return CUDA_ERROR_NOT_SUPPORTED;
    if (hStream == nullptr || count == 0 || numAttrs != 1 || attrsIdxs[0] != 0 ||
        attrs[0].srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (m.config.wsl != 0) {
      m.sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
      return CUDA_SUCCESS;
    }
    std::vector<Transfer> transfers;
    transfers.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
      transfers.push_back(
          {.target = pointer(dsts[i]), .source = pointer(srcs[i]), .size_bytes = sizes[i]});
    }
    return copy(m, entry, transfers, stream, symbol);
  });
}
