#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <utility>

#include "hostadam/engine.h"

namespace hostadam::python {

/// A host tensor that holds one offloaded gradient, whose value is `scale()` times the tensor's.
class GradientBuffer {
 public:
  explicit GradientBuffer(pybind11::object tensor) : tensor_(std::move(tensor)) {}

  [[nodiscard]] const pybind11::object& tensor() const { return tensor_; }
  /// Whether the gradient is zero, in which case the tensor's values mean nothing.
  [[nodiscard]] bool is_zero() const { return is_zero_; }
  [[nodiscard]] double scale() const { return scale_; }
  /// The tensor and its sum are complete once this ticket has finished.
  [[nodiscard]] Ticket ticket() const { return ticket_; }
  /// Of the unscaled gradient. It is empty unless the last offload was asked for it.
  [[nodiscard]] std::optional<double> sum_of_squares() const {
    return has_sum_ ? std::optional(sum_) : std::nullopt;
  }

  void clear() { reset(true); }
  void multiply(double factor) { scale_ *= factor; }
  /// Records that Python has written the gradient's whole value into the tensor.
  void mark_written() { reset(false); }

  /// Returns where the engine is to write the sum of squares.
  double* sum_target() { return &sum_; }
  void mark_offloaded(Ticket ticket, bool has_sum) {
    reset(false);
    ticket_ = ticket;
    has_sum_ = has_sum;
  }

 private:
  void reset(bool is_zero) {
    is_zero_ = is_zero;
    scale_ = 1;
    has_sum_ = false;
  }

  pybind11::object tensor_;
  bool is_zero_ = true;
  double scale_ = 1;
  Ticket ticket_ = 0;
  bool has_sum_ = false;
  double sum_ = 0;
};

}  // namespace hostadam::python
