// Allocation, pinning and copies, as NVIDIA's driver API reference describes them.

#include <cstring>
#include <span>
#include <utility>

#include "machine.h"

using namespace driver_double;

namespace {

struct Transfer {
  CUdeviceptr target;
  CUdeviceptr source;
  std::size_t size_bytes;

  [[nodiscard]] bool to_host() const { return (source & kDeviceBit) != 0; }
  [[nodiscard]] CUdeviceptr device() const { return to_host() ? source : target; }
  [[nodiscard]] CUdeviceptr host() const { return to_host() ? target : source; }
};

std::byte* backing(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address & ~kDeviceBit);  // NOLINT(performance-no-int-to-ptr)
}

CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

bool is_valid(const Machine& m, const Transfer& transfer) {
  const std::size_t size = transfer.size_bytes;
  const bool straddles =
      intersects(m.pinned, transfer.host(), size) && !containing(m.pinned, transfer.host(), size);
  return size != 0 && !straddles && containing(m.allocations, transfer.device(), size);
}

Clock::duration account(Machine& m, const Transfer& transfer) {
  const DoubleConfig& config = m.config;
  const auto bytes = static_cast<double>(transfer.size_bytes);
  const double busy_us =
      config.copy_us + (config.link_gb_per_s > 0 ? bytes / (config.link_gb_per_s * 1e3) : 0.0);
  (transfer.to_host() ? m.counts.download_us : m.counts.upload_us) += busy_us;
  (transfer.to_host() ? m.counts.downloaded_bytes : m.counts.uploaded_bytes) +=
      static_cast<std::int64_t>(transfer.size_bytes);
  const double jitter = transfer.to_host() ? config.download_jitter_us : config.upload_jitter_us;
  return microseconds(busy_us + (jitter * std::uniform_real_distribution()(m.random)));
}

/// Returns whether the caller has to wait for the copy.
bool enqueue(Machine& m, const Transfer& transfer, Stream& queue) {
  const std::weak_ptr allocation = containing(m.allocations, transfer.device(), 1);
  const std::weak_ptr pin = containing(m.pinned, transfer.host(), 1);
  const bool pinned = !pin.expired();
  const std::byte* source = backing(transfer.source);
  // Pageable memory is staged before the call returns, and may be overwritten at once.
  std::vector<std::byte> staged;
  if (!pinned && !transfer.to_host()) staged.assign(source, source + transfer.size_bytes);

  std::function<void()> effect = [=, staged = std::move(staged)] {
    const std::scoped_lock lock(machine().mutex);
    if (allocation.expired() || (pinned && pin.expired())) {
      ++machine().counts.violations;
    } else {
      std::memcpy(backing(transfer.target), staged.empty() ? source : staged.data(),
                  transfer.size_bytes);
    }
  };
  queue.run(account(m, transfer), m.config.skip_bytes != 0 ? nullptr : std::move(effect));
  return !pinned && transfer.to_host();
}

CUresult copy(Machine& m, Call& call, std::span<const Transfer> transfers, CUstream handle) {
  CUstream stream = m.resolve(handle);
  if (stream == nullptr) return CUDA_ERROR_INVALID_HANDLE;
  for (const Transfer& transfer : transfers) {
    if (!is_valid(m, transfer)) return CUDA_ERROR_INVALID_VALUE;
  }
  ++m.counts.copy_calls;
  bool blocks = false;
  // A batch promises no order, so it gets the less obvious one.
  for (std::size_t i = transfers.size(); i-- > 0;)
    blocks |= enqueue(m, transfers[i], stream->queue);
  if (blocks) return call.wait(stream->queue.mark());
  const auto extra_entries = static_cast<double>(transfers.size() - 1);
  return call.spend(m.config.call_us + (extra_entries * m.config.batch_entry_us));
}

CUresult copy_one(const char* symbol, const Transfer& transfer, bool to_host, CUstream stream) {
  return enter(symbol, Needs::Context, [&](Machine& m, Call& call) {
    if (transfer.to_host() != to_host) return CUDA_ERROR_INVALID_VALUE;
    return copy(m, call, {&transfer, 1}, stream);
  });
}

CUdeviceptr add_allocation(Machine& m, const void* memory, Range range) {
  const CUdeviceptr address = address_of(memory) | kDeviceBit;
  m.allocations[address] = std::make_shared<Range>(std::move(range));
  return address;
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr* dptr, std::size_t bytesize) {
  return enter(__func__, Needs::Context, [&](Machine& m, Call&) {
    if (bytesize == 0) return CUDA_ERROR_INVALID_VALUE;
    std::vector<std::byte> memory(bytesize);
    const std::byte* start = memory.data();
    const auto device = static_cast<int>(context_stack().back() - m.contexts.data());
    *dptr = add_allocation(m, start,
                           {.size_bytes = bytesize, .device = device, .owned = std::move(memory)});
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFree(CUdeviceptr dptr) {
  const std::scoped_lock lock(machine().mutex);
  return machine().allocations.erase(dptr) != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUdeviceptr double_adopt(void* memory, std::size_t size_bytes, int device) {
  const std::scoped_lock lock(machine().mutex);
  return add_allocation(machine(), memory,
                        {.size_bytes = size_bytes, .device = device, .owned = {}});
}

int double_locate(const void* memory, CUdeviceptr* address) {
  const std::scoped_lock lock(machine().mutex);
  *address = address_of(memory) | kDeviceBit;
  const auto range = containing(machine().allocations, *address, 1);
  return range ? range->device : -1;
}

CUresult cuMemHostRegister(void* p, std::size_t bytesize, unsigned Flags) {
  return enter(__func__, Needs::Context, [&](Machine& m, Call&) {
    // Memory that is pinned for one context only is not simulated.
    if (bytesize == 0 || (Flags & CU_MEMHOSTREGISTER_PORTABLE) == 0)
      return CUDA_ERROR_INVALID_VALUE;
    if (intersects(m.pinned, address_of(p), bytesize)) {
      return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    }
    m.pinned[address_of(p)] = std::make_shared<Range>(Range{.size_bytes = bytesize, .owned = {}});
    return CUDA_SUCCESS;
  });
}

CUresult cuMemHostUnregister(void* p) {
  return enter(__func__, Needs::Context, [&](Machine& m, Call&) {
    return m.pinned.erase(address_of(p)) != 0 ? CUDA_SUCCESS
                                              : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  });
}

CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, std::size_t ByteCount,
                           CUstream hStream) {
  return copy_one(__func__,
                  {.target = address_of(dstHost), .source = srcDevice, .size_bytes = ByteCount},
                  true, hStream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost, std::size_t ByteCount,
                           CUstream hStream) {
  return copy_one(__func__,
                  {.target = dstDevice, .source = address_of(srcHost), .size_bytes = ByteCount},
                  false, hStream);
}

// NOLINTBEGIN(readability-non-const-parameter): the signature is cuda.h's
CUresult cuMemcpyBatchAsync(CUdeviceptr* dsts, CUdeviceptr* srcs, std::size_t* sizes,
                            std::size_t count, CUmemcpyAttributes* attrs, std::size_t* attrsIdxs,
                            std::size_t numAttrs, std::size_t* failIdx, CUstream hStream) {
  // NOLINTEND(readability-non-const-parameter)
  return enter(__func__, Needs::Context, [&](Machine& m, Call& call) {
    *failIdx = SIZE_MAX;
    if (m.config.refuse_batches != 0) return CUDA_ERROR_NOT_SUPPORTED;
    if (hStream == nullptr || count == 0 || numAttrs != 1 || attrsIdxs[0] != 0 ||
        attrs[0].srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    std::vector<Transfer> transfers;
    transfers.reserve(count);
    for (std::size_t i = 0; i < count; ++i) {
      transfers.push_back({.target = dsts[i], .source = srcs[i], .size_bytes = sizes[i]});
    }
    return copy(m, call, transfers, hStream);
  });
}
