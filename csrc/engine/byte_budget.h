#pragma once

#include <cstddef>

namespace hostadam {

/// Limits the bytes of the gradients that wait on a device for their copy.
///
/// A gradient that is larger than the whole budget does not count against it, so that the smaller
/// ones behind it need not wait. Only one such gradient is admitted at a time.
class ByteBudget {
 public:
  explicit ByteBudget(std::size_t most_bytes) : most_bytes_(most_bytes) {}

  [[nodiscard]] bool admits(std::size_t bytes) const {
    return is_oversized(bytes) ? oversized_bytes_ == 0 : bytes_ + bytes <= most_bytes_;
  }
  /// Counts what another budget holds as a part of this one.
  void include(const ByteBudget& other) {
    bytes_ += other.bytes_;
    oversized_bytes_ += other.oversized_bytes_;
  }
  [[nodiscard]] bool is_empty() const { return bytes_ + oversized_bytes_ == 0; }
  void add(std::size_t bytes) {
    (is_oversized(bytes) ? oversized_bytes_ : bytes_) += bytes;
    if (bytes_ + oversized_bytes_ > peak_bytes_) peak_bytes_ = bytes_ + oversized_bytes_;
  }
  void remove(std::size_t bytes) { (is_oversized(bytes) ? oversized_bytes_ : bytes_) -= bytes; }

  [[nodiscard]] std::size_t peak_bytes() const { return peak_bytes_; }

 private:
  [[nodiscard]] bool is_oversized(std::size_t bytes) const { return bytes > most_bytes_; }

  std::size_t most_bytes_;
  std::size_t bytes_ = 0;
  std::size_t oversized_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

}  // namespace hostadam
