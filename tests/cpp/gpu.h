#pragma once

// What the CUDA tests do beside the engine. It works on the real driver and on the simulated one
// alike.

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <deque>
#include <thread>
#include <vector>

#include "../simulated_gpu/control.h"
#include "cuda/resources.h"

namespace hostadam::testing {

/// A function of the library that the engine opened, or null.
template <class Pointer>
Pointer driver_symbol(const char* name) {
  cuda::driver();
  const char* path = secure_getenv("HOSTADAM_CUDA_DRIVER");
  void* library = dlopen(path != nullptr ? path : "libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return reinterpret_cast<Pointer>(dlsym(library, name));
}

#define HOSTADAM_QUOTE(name) #name
/// Expands cuda.h's version macros first, so that cuMemAlloc finds cuMemAlloc_v2.
#define DRIVER(name) ::hostadam::testing::driver_symbol<decltype(&(name))>(HOSTADAM_QUOTE(name))

inline bool is_simulated() { return DRIVER(simulation_configure) != nullptr; }

inline void configure_simulation(const SimulationConfig& config) {
  if (is_simulated()) DRIVER(simulation_configure)(&config);
}

inline SimulationCounts counts() {
  SimulationCounts result{};
  DRIVER(simulation_counts)(&result);
  return result;
}

inline int device_count() {
  int count = 0;
  cuda::check(DRIVER(cuDeviceGetCount)(&count), "cuDeviceGetCount");
  return count;
}

/// Holds each device's context from the first test to the last. Otherwise every test would create
/// and destroy it, which takes a real driver a large part of a second.
inline const std::deque<cuda::Context>& held_contexts() {
  static const auto* const contexts = [] {
    auto* all = new std::deque<cuda::Context>;
    for (int device = 0; device < std::min(device_count(), 2); ++device) all->emplace_back(device);
    return all;
  }();
  return *contexts;
}

/// Keeps `stream` busy for 20 ms, as a backward pass would. A context must be current.
inline void stall(CUstream stream) {
  const auto sleep = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(20)); };
  cuda::check(DRIVER(cuLaunchHostFunc)(stream, sleep, nullptr), "cuLaunchHostFunc");
}

class DeviceBuffer {
 public:
  DeviceBuffer(const cuda::Context& context, const std::vector<std::byte>& initial)
      : context_(context), size_(initial.size()) {
    const cuda::Context::Scope scope(context);
    cuda::check(DRIVER(cuMemAlloc)(&address_, size_), "cuMemAlloc");
    context.api().copy_to_device(address_, initial.data(), size_, nullptr);
    context.api().synchronize_stream(nullptr);
  }
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;
  ~DeviceBuffer() {
    context_.clean_up([this](const cuda::Driver&) { free_(address_); });
  }

  [[nodiscard]] CUdeviceptr address() const { return address_; }
  [[nodiscard]] std::byte* pointer() const {
    return reinterpret_cast<std::byte*>(address_);  // NOLINT(performance-no-int-to-ptr)
  }

  /// Through the default stream, which waits for none of the engine's.
  [[nodiscard]] std::vector<std::byte> read() const {
    const cuda::Context::Scope scope(context_);
    std::vector<std::byte> bytes(size_);
    context_.api().copy_to_host(bytes.data(), address_, size_, nullptr);
    context_.api().synchronize_stream(nullptr);
    return bytes;
  }

 private:
  const cuda::Context& context_;
  decltype(&cuMemFree) free_ = DRIVER(cuMemFree);
  std::size_t size_;
  CUdeviceptr address_ = 0;
};

}  // namespace hostadam::testing
