#pragma once

#include <chrono>
#include <utility>

namespace hostadam {

class Stopwatch {
 public:
  /// The seconds since construction or the previous lap.
  double lap() {
    const auto previous = std::exchange(mark_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(mark_ - previous).count();
  }

 private:
  std::chrono::steady_clock::time_point mark_ = std::chrono::steady_clock::now();
};

}  // namespace hostadam
