#pragma once

#include <map>

#include "stream.h"

namespace simulated_gpu {

/// The times at which one unit of a card is busy. All streams share the unit, and work that was
/// booked earlier goes first.
class Calendar {
 public:
  /// Gives the work the unit's free time from `ready` on, and returns when it ends.
  Clock::time_point book(Clock::time_point ready, Clock::duration duration);

  /// The end of each busy interval, by its start. No two of them touch.
  [[nodiscard]] const std::map<Clock::time_point, Clock::time_point>& intervals() const {
    return intervals_;
  }

 private:
  std::map<Clock::time_point, Clock::time_point> intervals_;
};

}  // namespace simulated_gpu
