#include "host_clocks.h"

#include "control.h"

namespace simulated_gpu {
namespace {

thread_local std::uint64_t own_number = kUnnamedThreadsClock;

}  // namespace

void HostClocks::use(std::uint64_t number) { others_.try_emplace(own_number = number); }

void HostClocks::merge(std::uint64_t target, std::uint64_t source) {
  find(target).merge(find(source));
}

VectorClock& HostClocks::of_this_thread() {
  return others_.empty() ? any_thread_ : others_[own_number];
}

VectorClock& HostClocks::on(const Stream& stream) {
  return stream.creator == Creator::Driver ? any_thread_ : of_this_thread();
}

void HostClocks::learn(const Marker& marker) {
  any_thread_.merge(marker.clock);
  on(*marker.stream).merge(marker.clock);
}

VectorClock& HostClocks::find(std::uint64_t number) {
  if (number == kAnyThreadsClock) return any_thread_;
  return number == kThisThreadsClock ? of_this_thread() : others_[number];
}

}  // namespace simulated_gpu
