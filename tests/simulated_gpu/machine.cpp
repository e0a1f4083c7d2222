#include "machine.h"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <thread>
#include <utility>

namespace simulated_gpu {
namespace {

thread_local bool is_running = false;

int visible_devices() {
  const char* list = secure_getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return kMostDevices;
  const auto commas = static_cast<int>(std::ranges::count(std::string_view(list), ','));
  return *list == '\0' ? 0 : std::min(commas + 1, kMostDevices);
}

std::size_t bytes_per_device(double default_gib = 16) {
  const char* mebibytes = secure_getenv("SIMULATED_GPU_MIB");
  const auto fallback = static_cast<std::size_t>(default_gib * 1024);
  return (mebibytes != nullptr ? std::stoul(mebibytes) : fallback) << 20;
}

}  // namespace

Entry::Entry() {
  is_running = true;
  lock_ = std::unique_lock(machine().mutex);
}

Entry::~Entry() { is_running = false; }

void Entry::sleep_until(Clock::time_point time) {
  if (time <= Clock::now()) return;
  lock_.unlock();
  std::this_thread::sleep_until(time);
  lock_.lock();
}

void Entry::spend(double cpu_us) {
  lock_.unlock();
  const auto end = entered_ + microseconds(cpu_us);
  while (Clock::now() < end) {
  }
}

Machine::Machine() : device_count(visible_devices()), device_bytes(bytes_per_device()) {
  for (int device = 0; device < kMostDevices; ++device) {
    contexts.at(device).device = device;
    create_stream(device, Creator::Context);
  }
}

void Machine::start_timing(const SimulationCard& card) {
  timings.assign(kMostDevices, Timing(card));
  device_bytes = bytes_per_device(card.gib);
}

Stream* Machine::create_stream(int device, Creator creator) {
  // Reusing a finished stream's index keeps the clocks short, and orders nothing new.
  auto stream = std::ranges::find_if(streams, [&](const Stream& old) {
    return old.is_destroyed && host.of_any_thread()[old.index] >= old.tick();
  });
  if (stream == streams.end()) {
    stream = streams.emplace(stream);
    stream->index = streams.size() - 1;
  }
  stream->device = device;
  stream->creator = creator;
  stream->is_destroyed = false;
  return &*stream;
}

Stream* Machine::resolve(CUstream handle, int device) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return &streams.at(device);
  return handle->is_destroyed ? nullptr : handle;
}

CUevent Machine::create_event(int device, bool is_drivers) {
  auto event = std::make_unique<CUevent_st>();
  event->device = device;
  event->is_drivers = is_drivers;
  CUevent handle = event.get();
  events.emplace(handle, std::move(event));
  return handle;
}

CUresult Machine::record(CUevent event, Stream& stream) {
  if (!events.contains(event) || event->device != stream.device) return CUDA_ERROR_INVALID_HANDLE;
  stream.begin(host.on(stream));
  event->recorded = stream.mark();
  event->was_queried = false;
  return CUDA_SUCCESS;
}

CUresult Machine::wait_for_event(Stream& stream, CUevent event) {
  if (!events.contains(event)) return CUDA_ERROR_INVALID_HANDLE;
  // The wait takes the event as it is now. A later record does not change it.
  if (event->recorded) {
    stream.begin(host.on(stream));
    stream.follow(*event->recorded);
  }
  return CUDA_SUCCESS;
}

CUresult Machine::query(CUevent event) {
  if (!events.contains(event)) return CUDA_ERROR_INVALID_HANDLE;
  if (!event->recorded) return CUDA_SUCCESS;
  const Marker& marker = *event->recorded;
  if (host.of_any_thread()[marker.stream->index] < marker.tick()) {
    // Work that nobody has waited for is late at the first question, and polling still ends.
    const bool is_late = !std::exchange(event->was_queried, true) && !is_timed();
    if (is_late || marker.time > Clock::now()) return CUDA_ERROR_NOT_READY;
    marker.stream->run_until(marker.tick());
  }
  host.learn(marker);
  return sticky_error;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the original may change during the sleep
CUresult Machine::synchronize(Entry& entry, Marker marker) {
  entry.sleep_until(marker.time);
  marker.stream->run_until(marker.tick());
  host.learn(marker);
  return sticky_error;
}

CUresult Machine::synchronize(Entry& entry, CUevent event) {
  if (!events.contains(event)) return CUDA_ERROR_INVALID_HANDLE;
  return event->recorded ? synchronize(entry, *event->recorded) : CUDA_SUCCESS;
}

void Machine::finish(Entry& entry, int device) {
  // NOLINTNEXTLINE(modernize-loop-convert): another thread may add a stream during a sleep
  for (std::size_t i = 0; i < streams.size(); ++i) {
    Stream& stream = streams[i];
    if ((device < 0 || stream.device == device) && host.of_this_thread()[i] < stream.tick()) {
      const Marker marker = stream.mark();
      synchronize(entry, marker);
      host.of_this_thread().merge(marker.clock);
    }
  }
}

bool Machine::take_device_bytes(int device, std::size_t size_bytes) {
  std::size_t& used = contexts.at(device).allocated_bytes;
  if (size_bytes > device_bytes - used) return false;
  used += size_bytes;
  return true;
}

CUresult Machine::allocate(int device, std::size_t size_bytes, void*& address) {
  address = nullptr;
  if (!take_device_bytes(device, size_bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  address = map_device_memory(size_bytes, !is_timed());
  if (address == nullptr) {
    contexts.at(device).allocated_bytes -= size_bytes;
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  allocations[address] = {.size_bytes = size_bytes, .device = device};
  return CUDA_SUCCESS;
}

CUresult Machine::free(const void* address) {
  const auto range = release(allocations, address, "freeing device memory");
  if (!range) return CUDA_ERROR_INVALID_VALUE;
  contexts.at(range->device).allocated_bytes -= range->size_bytes;
  unmap_device_memory(address, range->size_bytes);
  return CUDA_SUCCESS;
}

CUresult Machine::pin(const void* start, std::size_t size_bytes, bool is_drivers) {
  if (size_bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (pinned.intersects(start, size_bytes)) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  pinned[start] = {.size_bytes = size_bytes, .is_drivers = is_drivers};
  if (is_timed()) fill_with_plausible_values(backing(start), size_bytes);
  return CUDA_SUCCESS;
}

CUresult Machine::unpin(const void* start) {
  return release(pinned, start, "unpinning") ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

std::optional<Range> Machine::release(Ranges& ranges, const void* start, const char* name) {
  const auto entry = ranges.extract(start);
  if (!entry) return std::nullopt;
  const std::int64_t before = detector.races + detector.other_races;
  detector.release(host.of_any_thread(), start, entry.mapped().size_bytes, name);
  if (detector.races + detector.other_races != before) {
    // A queued copy still refers to this memory.
    for (Stream& stream : streams) stream.run_until(stream.tick());
  }
  return entry.mapped();
}

bool Machine::is_valid(const Transfer& transfer) const {
  const std::size_t size = transfer.size_bytes;
  const auto is_one_range = [&](const void* start) {
    if (is_on_device(start)) return allocations.containing(start, size) != nullptr;
    return start != nullptr && (!pinned.intersects(start, size) || pinned.containing(start, size));
  };
  return size != 0 && is_one_range(transfer.target) && is_one_range(transfer.source);
}

bool Machine::is_pageable(const void* address) const {
  return !is_on_device(address) && pinned.containing(address, 1) == nullptr;
}

void Machine::count(const Transfer& transfer) {
  const bool to_host = is_on_device(transfer.source);
  if (to_host == is_on_device(transfer.target)) return;
  (to_host ? counts.downloaded_bytes : counts.uploaded_bytes) +=
      static_cast<std::int64_t>(transfer.size_bytes);
}

void Machine::copy(const Transfer& transfer, Stream& stream, Clock::duration duration,
                   const char* name) {
  const auto [target, source, size] = transfer;
  stream.begin(host.on(stream), duration);
  if (!is_pageable(target)) detector.access(stream, Use::Write, target, size, name);
  std::byte* to = backing(target);
  const std::byte* from = backing(source);
  if (is_pageable(source)) {
    // Pageable memory is staged before the call returns, and may be overwritten at once.
    stream.defer([to, staged = std::vector(from, from + size)] { std::ranges::copy(staged, to); });
  } else {
    detector.access(stream, Use::Read, source, size, name);
    stream.defer([to, from, count = size] { std::memmove(to, from, count); });
  }
}

Machine& machine() {
  // It is never destroyed, because torch calls the runtime from its own exit handlers.
  static Machine* const instance = [] {
    const auto unlock = [] { machine().mutex.unlock(); };
    pthread_atfork([] { machine().mutex.lock(); }, unlock, unlock);
    return new Machine;
  }();
  return *instance;
}

std::pmr::vector<CUcontext>& context_stack() {
  // It is not on the heap, where it would look like a leak for as long as its thread lives, and it
  // has no destructor, so that exit handlers can use it.
  struct Stack {
    std::array<std::byte, 256> room{};
    std::pmr::monotonic_buffer_resource arena{room.data(), room.size()};
    std::pmr::vector<CUcontext> contexts{&arena};
  };
  alignas(Stack) thread_local std::array<std::byte, sizeof(Stack)> storage;
  thread_local auto* const stack = new (storage.data()) Stack;
  return stack->contexts;
}

void set_current(CUcontext context) {
  if (!context_stack().empty()) context_stack().pop_back();
  if (context != nullptr) context_stack().push_back(context);
}

}  // namespace simulated_gpu

bool simulation_is_running() { return simulated_gpu::is_running; }
