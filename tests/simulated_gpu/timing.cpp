#include "timing.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <thread>
#include <vector>

#include "machine.h"

namespace simulated_gpu {
namespace {

/// What a kernel and a copy take on the card, however small they are.
constexpr double kKernelSeconds = 2e-6;
constexpr double kCopySeconds = 4e-6;
/// The CPU time in which the driver queues either.
constexpr double kCallMicroseconds = 3;
/// The driver passes pageable memory through a pinned buffer, at no more than this rate.
constexpr double kPageableBytesPerSecond = 12e9;
constexpr std::size_t kStagingBytes = std::size_t{1} << 20;
/// A launch blocks once its stream holds this many operations.
constexpr std::size_t kQueueEntries = 1024;
constexpr std::chrono::microseconds kMostOversleep{200};

Clock::duration from_seconds(double seconds) { return microseconds(seconds * 1e6); }

/// Does the CPU's part of a large pageable copy.
void pass_through_staging(const Transfer& transfer) {
  thread_local std::vector<std::byte> incoming = [] {
    std::vector<std::byte> bytes(kStagingBytes);
    fill_with_plausible_values(bytes.data(), bytes.size());
    return bytes;
  }();
  thread_local std::vector<std::byte> outgoing(kStagingBytes);
  for (std::size_t done = 0; done < transfer.size_bytes; done += kStagingBytes) {
    const std::size_t count = std::min(kStagingBytes, transfer.size_bytes - done);
    if (is_on_device(transfer.target)) {
      std::memcpy(outgoing.data(), backing(transfer.source) + done, count);
    } else {
      std::memcpy(backing(transfer.target) + done, incoming.data(), count);
    }
  }
}

}  // namespace

void fill_with_plausible_values(void* start, std::size_t size_bytes) {
  if (size_bytes <= kMostExactBytes) return;
  madvise(start, size_bytes, MADV_HUGEPAGE);
  // Each word is near 0.01, as one fp32 number and as two bf16 numbers.
  constexpr std::uint32_t kNearAHundredth = 0x3c003c00;
  constexpr std::uint32_t kFractions = 0x007f007f;
  constexpr std::uint32_t kGoldenRatio = 0x9e3779b9;
  auto* const words = static_cast<std::uint32_t*>(start);
  for (std::size_t i = 0; i < size_bytes / sizeof(*words); ++i) {
    const std::uint32_t fractions = (static_cast<std::uint32_t>(i) * kGoldenRatio) & kFractions;
    words[i] = words[i] == 0 ? kNearAHundredth | fractions : words[i];
  }
}

void Timing::enqueue(Entry& entry, Stream& stream, Calendar* calendar, double seconds) {
  auto& ends = stream.queued_until;
  // A sleep costs more than a launch, so each one makes room for several.
  if (ends.size() >= kQueueEntries) entry.sleep_until(ends[kQueueEntries / 32]);
  ends.erase(ends.begin(), std::ranges::upper_bound(ends, Clock::now()));

  stream.begin(machine().host.on(stream));
  const Clock::duration duration = from_seconds(seconds);
  stream.idle_from = calendar != nullptr ? calendar->book(stream.idle_from, duration)
                                         : stream.idle_from + duration;
  ends.push_back(stream.idle_from);
}

void Timing::launch(Entry& entry, Stream& stream, double flops, double bytes) {
  const double seconds =
      std::max(flops / (card_.tflops * 1e12), bytes / (card_.memory_gb_per_s * 1e9));
  enqueue(entry, stream, calendar_of(SimulationUnit::Compute), kKernelSeconds + seconds);
  entry.spend(kCallMicroseconds);
}

void Timing::copy(Entry& entry, Stream& stream, std::span<const Transfer> transfers) {
  const Clock::time_point first_start = stream.idle_from;
  std::vector<Transfer> blocking;
  for (const Transfer& transfer : transfers) {
    const auto bytes = static_cast<double>(transfer.size_bytes);
    const bool is_exact = transfer.size_bytes <= kMostExactBytes;
    // An exact kernel has run at its launch, so the source already has its values.
    if (is_exact) {
      std::memmove(backing(transfer.target), backing(transfer.source), transfer.size_bytes);
    }
    const bool to_host = !is_on_device(transfer.target);
    if (!to_host && is_on_device(transfer.source)) {
      launch(entry, stream, 0, 2 * bytes);
      return;
    }

    const bool is_pageable = machine().is_pageable(to_host ? transfer.target : transfer.source);
    const double link = card_.link_gb_per_s * 1e9;
    const double rate = is_pageable ? std::min(link, kPageableBytesPerSecond) : link;
    // A small copy slips in between the pieces of other streams' large ones.
    Calendar* calendar = calendar_of(to_host ? SimulationUnit::Download : SimulationUnit::Upload);
    enqueue(entry, stream, is_exact ? nullptr : calendar, kCopySeconds + (bytes / rate));
    if (is_pageable && (to_host || !is_exact)) blocking.push_back(transfer);
    if (stream.creator == Creator::Driver) {
      unserved_.push_back({stream.idle_from, from_seconds(bytes / (card_.ram_gb_per_s * 1e9))});
    }
  }
  const Clock::time_point last_end = stream.idle_from;
  entry.spend(kCallMicroseconds);

  for (const Transfer& transfer : blocking) {
    if (transfer.size_bytes > kMostExactBytes) {
      std::this_thread::sleep_until(first_start);
      pass_through_staging(transfer);
    }
    std::this_thread::sleep_until(last_end);
  }
}

void Timing::share_the_ram(Entry& entry, Clock::time_point asleep_from) {
  std::erase_if(unserved_, [this, now = Clock::now()](const RamUse& use) {
    if (use.end <= now) ram_owed_ += use.duration;
    return use.end <= now;
  });
  const Clock::time_point served_at = asleep_from + ram_owed_;
  const bool is_held_back = served_at > Clock::now();
  entry.sleep_until(served_at);
  const Clock::duration overslept = is_held_back ? Clock::now() - served_at : Clock::duration{};
  ram_owed_ = -std::min<Clock::duration>(overslept, kMostOversleep);
}

}  // namespace simulated_gpu
