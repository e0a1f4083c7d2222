// The driver's virtual memory management, on which torch's `expandable_segments` rests. Only torch
// makes these calls, so they are not counted and never made to fail. Memory loses its contents when
// it is unmapped, and cannot be shared with another process.

#include "machine.h"

using namespace simulated_gpu;

namespace {

constexpr std::size_t kGranuleBytes = std::size_t{2} << 20;

void* pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

CUresult cuMemGetAllocationGranularity(std::size_t* granularity,
                                       const CUmemAllocationProp* /*prop*/,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *granularity = kGranuleBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* ptr, std::size_t size, std::size_t /*alignment*/,
                             CUdeviceptr /*addr*/, unsigned long long /*flags*/) {
  *ptr = reinterpret_cast<CUdeviceptr>(reserve_device_addresses(size));
  return *ptr != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, std::size_t size) {
  const Entry entry;
  if (machine().allocations.intersects(pointer(ptr), size)) return CUDA_ERROR_INVALID_VALUE;
  unmap_device_memory(pointer(ptr), size);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* prop, unsigned long long /*flags*/) {
  const Entry entry;
  Machine& m = machine();
  if (size % kGranuleBytes != 0) return CUDA_ERROR_INVALID_VALUE;
  if (!m.take_device_bytes(prop->location.id, size)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = m.physical.empty() ? 1 : m.physical.rbegin()->first + 1;
  m.physical[*handle] = {.size_bytes = size, .device = prop->location.id, .joins_the_next = true};
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const Entry entry;
  const auto released = machine().physical.extract(handle);
  if (!released) return CUDA_ERROR_INVALID_VALUE;
  machine().contexts.at(released.mapped().device).allocated_bytes -= released.mapped().size_bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, std::size_t size, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  const Entry entry;
  Machine& m = machine();
  const auto found = m.physical.find(handle);
  if (found == m.physical.end() || offset != 0 || size != found->second.size_bytes ||
      m.allocations.intersects(pointer(ptr), size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (map_device_memory(size, !m.is_timed(), pointer(ptr)) == nullptr) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  m.allocations[pointer(ptr)] = found->second;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, std::size_t size) {
  const Entry entry;
  Machine& m = machine();
  for (std::size_t done = 0; done < size;) {
    const auto range = m.release(m.allocations, pointer(ptr + done), "unmapping device memory");
    if (!range) return CUDA_ERROR_INVALID_VALUE;
    done += range->size_bytes;
  }
  reserve_device_addresses(size, pointer(ptr));
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, std::size_t size, const CUmemAccessDesc* /*desc*/,
                        std::size_t /*count*/) {
  const Entry entry;
  const bool is_mapped = machine().allocations.containing(pointer(ptr), size) != nullptr;
  return is_mapped ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
