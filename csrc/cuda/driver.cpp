#include "cuda/driver.h"

#include <dlfcn.h>
#include <sys/types.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <string>

#include "hostadam/errors.h"

namespace hostadam::cuda {
namespace {

std::atomic<pid_t> opened_by{0};
std::atomic<bool> exiting{false};

void check_with(const Driver& api, CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  api.error_name.unchecked(result, &name);
  throw CudaError(std::string(call) + " failed: " + (name != nullptr ? name : "unknown error") +
                  " (" + std::to_string(result) + ")");
}

template <class Pointer>
bool find(void* library, Function<Pointer>& function) {
  function.unchecked = reinterpret_cast<Pointer>(dlsym(library, function.symbol));
  return function.unchecked != nullptr;
}

Driver open_driver() {
  const char* path = secure_getenv("HOSTADAM_CUDA_DRIVER");
  void* library = dlopen(path != nullptr && *path != '\0' ? path : "libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread
    throw CudaError(std::string("cannot open the CUDA driver: ") + dlerror());
  }

  Driver api;
  const auto require = [&](auto&... functions) {
    const auto one = [&](auto& function) {
      if (!find(library, function)) {
        throw CudaError(std::string("the CUDA driver lacks ") + function.symbol);
      }
    };
    (one(functions), ...);
  };
  require(api.error_name, api.init, api.device_get, api.device_attribute, api.retain_context,
          api.release_context, api.push_context, api.pop_context, api.create_stream,
          api.destroy_stream, api.synchronize_stream, api.stream_wait_event,
          api.stream_is_capturing, api.create_event, api.destroy_event, api.record_event,
          api.synchronize_event, api.query_event, api.register_host, api.unregister_host,
          api.copy_to_host, api.copy_to_device);
  find(library, api.copy_batch);

  check_with(api, api.init.unchecked(0), api.init.symbol);
  opened_by = getpid();
  // Registered after the driver's own exit handlers, so it runs before them.
  std::atexit(stop_cleaning_up);
  return api;
}

const Driver& opened_driver() {
  static const Driver api = open_driver();
  return api;
}

}  // namespace

const Driver& driver() {
  const Driver& api = opened_driver();
  if (opened_by != getpid()) {
    throw CudaError("CUDA cannot be used in a forked child; start it with the 'spawn' method");
  }
  return api;
}

void check(CUresult result, const char* call) { check_with(opened_driver(), result, call); }

bool may_clean_up() noexcept { return !exiting && opened_by == getpid(); }

void stop_cleaning_up() noexcept { exiting = true; }

}  // namespace hostadam::cuda
