#pragma once

// The simulated devices and everything on them. The driver API and the runtime API are both thin
// layers over this, so torch and hostadam share streams, events and memory as they do on a GPU.

#include <sys/types.h>

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "control.h"
#include "host_clocks.h"
#include "memory.h"
#include "race_detector.h"
#include "stream.h"
#include "timing.h"

// cuda.h leaves these types for the driver to define.
struct CUctx_st {
  int device = 0;
  int references = 0;
  /// The runtime API holds a reference from its first use of the device until the process ends.
  bool is_runtimes = false;
  std::size_t allocated_bytes = 0;
};

struct CUevent_st {
  int device = 0;
  bool is_drivers = false;
  std::optional<simulated_gpu::Marker> recorded;
  bool was_queried = false;
};

namespace simulated_gpu {

inline constexpr int kMostDevices = 2;

/// Holds the machine's lock for one API call, and marks the thread for simulation_is_running().
class Entry {
 public:
  Entry();
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry();

  /// Lets other threads in while this one sleeps.
  void sleep_until(Clock::time_point time);
  /// Ends the call by spinning, without the lock, until it has taken `cpu_us` in all.
  void spend(double cpu_us);

 private:
  Clock::time_point entered_ = Clock::now();
  std::unique_lock<std::mutex> lock_;
};

/// Every use needs an Entry.
struct Machine {
  Machine();

  void start_timing(const SimulationCard& card);
  /// It never changes once a device is in use, so it needs no Entry.
  [[nodiscard]] bool is_timed() const { return !timings.empty(); }
  Timing& timing_of(const Stream& stream) { return timings.at(stream.device); }

  Stream* create_stream(int device, Creator creator);
  /// A null handle is the default stream of `device`. Returns null for a destroyed stream.
  Stream* resolve(CUstream handle, int device);
  CUevent create_event(int device, bool is_drivers);

  CUresult record(CUevent event, Stream& stream);
  CUresult wait_for_event(Stream& stream, CUevent event);
  CUresult query(CUevent event);
  /// Blocks the host until `marker`. Its result is an error that an earlier operation has left.
  CUresult synchronize(Entry& entry, Marker marker);
  CUresult synchronize(Entry& entry, CUevent event);
  /// Completes the work of one device, or of all if `device` is negative.
  void finish(Entry& entry, int device);

  /// Returns false, having taken nothing, if the device has no room.
  bool take_device_bytes(int device, std::size_t size_bytes);
  CUresult allocate(int device, std::size_t size_bytes, void*& address);
  CUresult free(const void* address);
  CUresult pin(const void* start, std::size_t size_bytes, bool is_drivers);
  CUresult unpin(const void* start);
  /// Forgets a range that is being freed, unmapped or unpinned, and returns it.
  std::optional<Range> release(Ranges& ranges, const void* start, const char* name);

  [[nodiscard]] bool is_valid(const Transfer& transfer) const;
  [[nodiscard]] bool is_pageable(const void* address) const;
  /// Adds a copy's bytes to the counts, if it crosses the link.
  void count(const Transfer& transfer);
  /// Queues a valid copy outside the timed mode. Its caller must wait for the stream if the target
  /// is pageable.
  void copy(const Transfer& transfer, Stream& stream, Clock::duration duration, const char* name);

  std::mutex mutex;
  int device_count;
  std::size_t device_bytes;
  std::array<CUctx_st, kMostDevices> contexts;
  /// The default streams come first, in the order of the devices.
  std::deque<Stream> streams;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
  Ranges allocations;
  Ranges pinned;
  /// What cuMemCreate has allocated, by its handle.
  std::map<CUmemGenericAllocationHandle, Range> physical;
  RaceDetector detector;
  /// In the timed mode, it has an element for each device.
  std::vector<Timing> timings;
  HostClocks host;
  CUresult sticky_error = CUDA_SUCCESS;

  pid_t initialised_by = 0;
  SimulationConfig config;
  SimulationCounts counts{};
  std::int64_t contexts_created = 0;
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): runs must repeat
  std::string failing_symbol;
  std::int64_t calls_until_failure = 0;
  CUresult failure = CUDA_SUCCESS;
};

Machine& machine();
/// This thread's contexts. The last one is current.
std::pmr::vector<CUcontext>& context_stack();
void set_current(CUcontext context);

}  // namespace simulated_gpu
