#include "calendar.h"

#include <algorithm>
#include <iterator>

namespace simulated_gpu {

Clock::time_point Calendar::book(Clock::time_point ready, Clock::duration duration) {
  auto met = intervals_.upper_bound(ready);
  if (met != intervals_.begin() && std::prev(met)->second >= ready) --met;

  // Each interval that the work runs into delays it, and becomes a part of the new interval.
  Clock::time_point start = ready;
  Clock::time_point end = ready + duration;
  for (; met != intervals_.end() && met->first < end; met = intervals_.erase(met)) {
    start = std::min(start, met->first);
    end += met->second - std::max(met->first, ready);
  }
  intervals_.emplace_hint(met, start, end);
  return end;
}

}  // namespace simulated_gpu
