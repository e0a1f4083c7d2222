#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "cuda/resources.h"

namespace hostadam::cuda {

struct Copy {
  std::byte* host;
  const void* device;
  std::size_t size_bytes;
};

/// Both directions between the ring's slots and one device, each on a stream of its own.
class Link {
 public:
  Link(int ordinal, std::size_t slots);

  [[nodiscard]] const Context& context() const { return context_; }

  /// Starts `after` those events, which may be another device's.
  const Event& download(std::size_t slot, std::span<const Copy> copies,
                        std::span<const Event* const> after);
  const Event& upload(std::size_t slot, std::span<const Copy> copies);

  /// Waits until no copy is in flight, ignoring errors.
  void drain() const noexcept;

 private:
  enum class Direction : std::uint8_t { ToHost, ToDevice };

  void enqueue(Direction direction, std::span<const Copy> copies, CUstream stream);
  bool try_batch(Direction direction, std::span<const Copy> copies, CUstream stream);

  Context context_;
  Stream down_;
  Stream up_;
  std::deque<Event> downloaded_;
  std::deque<Event> uploaded_;
  bool can_batch_;
};

}  // namespace hostadam::cuda
