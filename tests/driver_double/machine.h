#pragma once

// The simulated machine behind the double's entry points: two devices and what lives on them.

#include <sys/types.h>

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <memory_resource>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "control.h"
#include "stream.h"

// cuda.h leaves these three for the driver to define.
struct CUstream_st {
  CUcontext context = nullptr;
  bool capturing = false;
  driver_double::Stream queue;
};

struct CUctx_st {
  int references = 0;
  std::unique_ptr<CUstream_st> default_stream;
};

struct CUevent_st {
  CUcontext context = nullptr;
  std::optional<driver_double::Marker> captured;
};

namespace driver_double {

inline constexpr int kDevices = 2;
/// Set in every device address, which makes it no valid host address.
inline constexpr CUdeviceptr kDeviceBit = CUdeviceptr{1} << 54;

struct Range {
  std::size_t size_bytes = 0;
  int device = -1;
  std::vector<std::byte> owned;
};
/// By start address. A copy holds a weak reference, to notice memory that goes while it is queued.
using Ranges = std::map<std::uintptr_t, std::shared_ptr<Range>>;

/// The range that holds all of [start, start + size), if one does.
std::shared_ptr<Range> containing(const Ranges& ranges, std::uintptr_t start, std::size_t size);
bool intersects(const Ranges& ranges, std::uintptr_t start, std::size_t size);

struct Machine {
  std::mutex mutex;
  pid_t initialised_by = 0;
  std::array<CUctx_st, kDevices> contexts;
  std::map<CUstream, std::unique_ptr<CUstream_st>> streams;
  std::vector<std::unique_ptr<CUstream_st>> destroyed;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
  Ranges allocations;
  Ranges pinned;

  DoubleConfig config;
  DoubleCounts counts{};
  std::mt19937 random{1};  // NOLINT(bugprone-random-generator-seed): runs must repeat
  std::string failing_symbol;
  std::int64_t calls_until_failure = 0;
  CUresult failure = CUDA_SUCCESS;

  /// A null handle is the current context's default stream. Null if the handle is not alive.
  CUstream resolve(CUstream handle);
};

Machine& machine();
std::pmr::vector<CUcontext>& context_stack();

/// No failure is injected into a call that only releases a handle: nobody could act on it.
enum class Needs : std::uint8_t { Nothing, Init, Context, Handle };

/// One entry point's call: it holds the machine's lock, and does the checks common to all.
class Call {
 public:
  Call(const char* symbol, Needs needs);

  [[nodiscard]] CUresult refusal() const { return refusal_; }
  /// Both release the lock. The second spins until the whole call has taken `cpu_us`.
  CUresult wait(const Marker& marker);
  CUresult spend(double cpu_us);

 private:
  Clock::time_point entered_ = Clock::now();
  std::unique_lock<std::mutex> lock_;
  CUresult refusal_ = CUDA_SUCCESS;
};

template <class Body>
CUresult enter(const char* symbol, Needs needs, const Body& body) {
  const Running running;
  Call call(symbol, needs);
  return call.refusal() != CUDA_SUCCESS ? call.refusal() : body(machine(), call);
}

}  // namespace driver_double
