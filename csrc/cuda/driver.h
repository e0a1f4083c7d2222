#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

namespace hostadam::cuda {

/// Throws CudaError, naming `call` and the driver's error, unless `result` is CUDA_SUCCESS.
void check(CUresult result, const char* call);

/// An exported driver function. Calling it throws CudaError on failure; `unchecked` does not.
template <class Pointer>
struct Function {
  const char* symbol;
  Pointer unchecked = nullptr;

  template <class... Args>
  void operator()(Args... args) const {
    check(unchecked(args...), symbol);
  }
};

/// Each type is that of the symbol's own ABI version, so any toolkit's header gives the same table.
struct Driver {
  Function<PFN_cuGetErrorName_v6000> error_name{"cuGetErrorName"};
  Function<PFN_cuInit_v2000> init{"cuInit"};
  Function<PFN_cuDeviceGet_v2000> device_get{"cuDeviceGet"};
  Function<PFN_cuDeviceGetAttribute_v2000> device_attribute{"cuDeviceGetAttribute"};
  Function<PFN_cuDevicePrimaryCtxRetain_v7000> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<PFN_cuDevicePrimaryCtxRelease_v11000> release_context{"cuDevicePrimaryCtxRelease_v2"};
  Function<PFN_cuCtxPushCurrent_v4000> push_context{"cuCtxPushCurrent_v2"};
  Function<PFN_cuCtxPopCurrent_v4000> pop_context{"cuCtxPopCurrent_v2"};
  Function<PFN_cuStreamCreate_v2000> create_stream{"cuStreamCreate"};
  Function<PFN_cuStreamDestroy_v4000> destroy_stream{"cuStreamDestroy_v2"};
  Function<PFN_cuStreamSynchronize_v2000> synchronize_stream{"cuStreamSynchronize"};
  Function<PFN_cuStreamWaitEvent_v3020> stream_wait_event{"cuStreamWaitEvent"};
  Function<PFN_cuStreamIsCapturing_v10000> stream_is_capturing{"cuStreamIsCapturing"};
  Function<PFN_cuEventCreate_v2000> create_event{"cuEventCreate"};
  Function<PFN_cuEventDestroy_v4000> destroy_event{"cuEventDestroy_v2"};
  Function<PFN_cuEventRecord_v2000> record_event{"cuEventRecord"};
  Function<PFN_cuEventSynchronize_v2000> synchronize_event{"cuEventSynchronize"};
  Function<PFN_cuEventQuery_v2000> query_event{"cuEventQuery"};
  Function<PFN_cuMemHostRegister_v6050> register_host{"cuMemHostRegister_v2"};
  Function<PFN_cuMemHostUnregister_v4000> unregister_host{"cuMemHostUnregister"};
  Function<PFN_cuMemcpyDtoHAsync_v3020> copy_to_host{"cuMemcpyDtoHAsync_v2"};
  Function<PFN_cuMemcpyHtoDAsync_v3020> copy_to_device{"cuMemcpyHtoDAsync_v2"};
  /// Null in drivers older than CUDA 12.8.
  Function<PFN_cuMemcpyBatchAsync_v12080> copy_batch{"cuMemcpyBatchAsync"};
};

/// Opens libcuda.so.1, or the library that HOSTADAM_CUDA_DRIVER names, on first use.
/// Throws CudaError if that fails, or in a forked child of the process that opened it.
const Driver& driver();

/// Whether a destructor may call the driver: not in a forked child, and not during exit.
bool may_clean_up() noexcept;
void stop_cleaning_up() noexcept;

}  // namespace hostadam::cuda
