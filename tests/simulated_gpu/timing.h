#pragma once

// The timed mode, in which kernels and copies take the time that a given card would need. Large
// ones are not carried out, since that would take the cores whose speed is being measured.

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>

#include "calendar.h"
#include "control.h"
#include "memory.h"
#include "stream.h"

namespace simulated_gpu {

class Entry;

/// Tensors and copies up to this size keep their values, on which a program's branches rest.
inline constexpr std::size_t kMostExactBytes = std::size_t{128} << 10;

/// Fills the unwritten words of host memory with small numbers, as a large download would have.
void fill_with_plausible_values(void* start, std::size_t size_bytes);

/// The clock of one card. `launch` and `copy` end their API call, and release its lock.
class Timing {
 public:
  explicit Timing(const SimulationCard& card) : card_(card) {}

  void launch(Entry& entry, Stream& stream, double flops, double bytes);
  void copy(Entry& entry, Stream& stream, std::span<const Transfer> transfers);

  /// Holds back a thread that has waited for hostadam's copies until the RAM has served them too.
  ///
  /// Between two such waits hostadam's threads use all of the RAM's bandwidth, so on a real machine
  /// the copies and the threads take turns with it. Time that was spent waiting since `asleep_from`
  /// counts, because the RAM was then free.
  void share_the_ram(Entry& entry, Clock::time_point asleep_from);

  [[nodiscard]] const Calendar& calendar(SimulationUnit unit) const {
    return calendars_.at(static_cast<std::size_t>(unit));
  }

 private:
  struct RamUse {
    Clock::time_point end;
    Clock::duration duration;
  };

  /// Blocks while the stream's queue is full. Work without a calendar waits only for its stream.
  static void enqueue(Entry& entry, Stream& stream, Calendar* calendar, double seconds);
  Calendar* calendar_of(SimulationUnit unit) {
    return &calendars_.at(static_cast<std::size_t>(unit));
  }

  SimulationCard card_;
  std::array<Calendar, 3> calendars_;
  std::deque<RamUse> unserved_;
  /// A sleep that has lasted too long makes this negative, and shortens the next.
  Clock::duration ram_owed_{};
};

}  // namespace simulated_gpu
