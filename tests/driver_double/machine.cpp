#include "machine.h"

#include <unistd.h>

namespace driver_double {

std::shared_ptr<Range> containing(const Ranges& ranges, std::uintptr_t start, std::size_t size) {
  auto range = ranges.upper_bound(start);
  if (range == ranges.begin()) return nullptr;
  --range;
  return start + size <= range->first + range->second->size_bytes ? range->second : nullptr;
}

bool intersects(const Ranges& ranges, std::uintptr_t start, std::size_t size) {
  const auto next = ranges.lower_bound(start);
  return containing(ranges, start, 1) || (next != ranges.end() && next->first < start + size);
}

CUstream Machine::resolve(CUstream handle) {
  if (handle != nullptr) return streams.contains(handle) ? handle : nullptr;
  CUcontext context = context_stack().back();
  if (!context->default_stream) {
    context->default_stream = std::make_unique<CUstream_st>();
    context->default_stream->context = context;
  }
  return context->default_stream.get();
}

Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

std::pmr::vector<CUcontext>& context_stack() {
  // Not on the heap, where it would look like a leak for as long as its thread lives.
  thread_local std::array<std::byte, 256> room;
  thread_local std::pmr::monotonic_buffer_resource arena(room.data(), room.size());
  thread_local std::pmr::vector<CUcontext> stack(&arena);
  return stack;
}

Call::Call(const char* symbol, Needs needs) : lock_(machine().mutex) {
  Machine& m = machine();
  ++m.counts.calls;
  const bool counted = m.failing_symbol.empty() || m.failing_symbol == symbol;
  if (counted && needs != Needs::Handle && --m.calls_until_failure == 0) {
    refusal_ = m.failure;
  } else if (needs != Needs::Nothing && m.initialised_by != getpid()) {
    refusal_ = CUDA_ERROR_NOT_INITIALIZED;
  } else if (needs == Needs::Context && context_stack().empty()) {
    refusal_ = CUDA_ERROR_INVALID_CONTEXT;
  } else if (needs == Needs::Context && context_stack().back()->references == 0) {
    refusal_ = CUDA_ERROR_CONTEXT_IS_DESTROYED;
  }
}

CUresult Call::wait(const Marker& marker) {
  const Marker own = marker;  // NOLINT(performance-unnecessary-copy-initialization): unlocked next
  lock_.unlock();
  std::this_thread::sleep_until(own.get());
  return CUDA_SUCCESS;
}

CUresult Call::spend(double cpu_us) {
  lock_.unlock();
  const auto end = entered_ + microseconds(cpu_us);
  while (Clock::now() < end) {
  }
  return CUDA_SUCCESS;
}

}  // namespace driver_double

using driver_double::machine;

void double_configure(const DoubleConfig* config) {
  const std::scoped_lock lock(machine().mutex);
  machine().config = *config;
  machine().counts = {};
  machine().calls_until_failure = 0;
}

void double_counts(DoubleCounts* counts) {
  auto& m = machine();
  const std::scoped_lock lock(m.mutex);
  *counts = m.counts;
  for (const auto& [start, range] : m.pinned) {
    counts->pinned_bytes += static_cast<std::int64_t>(range->size_bytes);
  }
  for (const auto& [handle, stream] : m.streams) {
    counts->queued_operations += static_cast<std::int64_t>(stream->queue.queued());
  }
  for (const auto& context : m.contexts) counts->context_references += context.references;
  counts->streams = static_cast<std::int64_t>(m.streams.size());
  counts->events = static_cast<std::int64_t>(m.events.size());
}

void double_settle() {
  // They finish after the lock is released.
  std::vector<std::unique_ptr<CUstream_st>> streams;
  const std::scoped_lock lock(machine().mutex);
  streams.swap(machine().destroyed);
  for (auto& context : machine().contexts) streams.push_back(std::move(context.default_stream));
}

void double_fail(const char* symbol, std::int64_t nth, CUresult result) {
  const std::scoped_lock lock(machine().mutex);
  machine().failing_symbol = symbol != nullptr ? symbol : "";
  machine().calls_until_failure = nth;
  machine().failure = result;
}
