#pragma once

// The switches of the test double of libcuda.so.1. tests/python/driver_double.py mirrors them.

#include <cuda.h>

#include <cstddef>
#include <cstdint>

extern "C" {

struct DoubleConfig {
  /// Each copy first waits a random time up to this.
  double download_jitter_us = 0;
  double upload_jitter_us = 0;
  /// Of each direction of each device; 0 is unlimited.
  double link_gb_per_s = 0;
  /// What each copy adds on the link, batched or not.
  double copy_us = 0;
  /// CPU time that each queuing call takes from its caller, and that each entry of a batch adds.
  double call_us = 0;
  double batch_entry_us = 0;
  /// A real copy engine uses no core. When timing, this keeps the double from taking ours.
  std::int32_t skip_bytes = 0;
  /// Answers batched copies with CUDA_ERROR_NOT_SUPPORTED.
  std::int32_t refuse_batches = 0;
};

struct DoubleCounts {
  std::int64_t calls;
  std::int64_t copy_calls;
  std::int64_t downloaded_bytes;
  std::int64_t uploaded_bytes;
  /// The time that the links were busy, by direction.
  double download_us;
  double upload_us;
  /// Copies whose memory was freed or unpinned while they were in flight.
  std::int64_t violations;
  // What is alive now; double_configure() leaves these alone.
  std::int64_t pinned_bytes;
  std::int64_t streams;
  std::int64_t events;
  std::int64_t context_references;
  std::int64_t queued_operations;
};

/// Also zeroes the counts and cancels double_fail().
void double_configure(const DoubleConfig* config);
void double_counts(DoubleCounts* counts);
/// The `nth` call from now, counted from 1, of `symbol`, or of any symbol if null, gives `result`.
void double_fail(const char* symbol, std::int64_t nth, CUresult result);

/// Whether this thread is within a driver call or is a stream's, so that a test spares its memory.
bool double_is_running();
/// Waits for every destroyed and every default stream, and frees them.
void double_settle();

/// Keeps a stream busy, as a kernel would, at no cost to the CPU.
CUresult double_compute(CUstream stream, double duration_us);

/// Treats host memory as an allocation on `device`, and gives its device address, which faults if
/// the CPU reads it. cuMemFree ends that.
CUdeviceptr double_adopt(void* memory, std::size_t size_bytes, int device);
/// The device whose allocation holds this host address, or -1.
int double_locate(const void* memory, CUdeviceptr* address);

/// A DLPack exchange table like `inner`, in which adopted memory is on its CUDA device.
const void* double_exchange_api(const void* inner);
void double_set_current_stream(int device, CUstream stream);
}
