#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>
#include <utility>

#include "hostadam/engine.h"

namespace hostadam::python {

/// A host tensor that holds one offloaded gradient, whose value is `scale()` times the tensor's.
class GradientBuffer {
 public:
  enum class Contents : std::uint8_t {
    /// The gradient is zero, and the tensor's values mean nothing.
    Zeros,
    Gradient,
    /// An early update has replaced the gradient with the new weight.
    NewWeight,
    /// A step has delivered that weight.
    UsedUp,
  };

  explicit GradientBuffer(pybind11::object tensor) : tensor_(std::move(tensor)) {}

  [[nodiscard]] const pybind11::object& tensor() const { return tensor_; }
  [[nodiscard]] Contents contents() const { return contents_; }
  [[nodiscard]] double scale() const { return scale_; }
  /// The tensor and its sum are complete once this ticket has finished.
  [[nodiscard]] Ticket ticket() const { return ticket_; }
  /// Of the unscaled gradient. It is empty unless the last offload was asked for it.
  [[nodiscard]] std::optional<double> sum_of_squares() const {
    return has_sum_ ? std::optional(sum_) : std::nullopt;
  }

  void clear() { become(Contents::Zeros); }
  void multiply(double factor) { scale_ *= factor; }
  /// Records that Python has written the gradient's whole value into the tensor.
  void mark_written() { become(Contents::Gradient); }
  void mark_delivered() {
    if (contents_ == Contents::NewWeight) contents_ = Contents::UsedUp;
  }

  /// Returns where the engine is to write the sum of squares.
  double* sum_target() { return &sum_; }
  void mark_offloaded(Ticket ticket, bool has_sum, bool is_early) {
    become(is_early ? Contents::NewWeight : Contents::Gradient);
    ticket_ = ticket;
    has_sum_ = has_sum;
  }

 private:
  void become(Contents contents) {
    contents_ = contents;
    scale_ = 1;
    has_sum_ = false;
  }

  pybind11::object tensor_;
  Contents contents_ = Contents::Zeros;
  double scale_ = 1;
  Ticket ticket_ = 0;
  bool has_sum_ = false;
  double sum_ = 0;
};

}  // namespace hostadam::python
