#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "hostadam/engine.h"
#include "python/tensor_view.h"

namespace hostadam::python {

/// A host tensor that receives one parameter's gradients.
struct ParkedGradient {
  explicit ParkedGradient(pybind11::object host_tensor) : tensor(std::move(host_tensor)) {}

  pybind11::object tensor;
  bool accumulate = false;
  /// Set by an early update, which leaves the new weight in `tensor`.
  bool holds_weight = false;
  /// Whether parking also takes the sum of squares.
  bool has_sum = false;
  double sum_of_squares = 0;
};

/// Keeps tensors alive while the engine works on them in the background, and makes their other
/// users wait. The GIL guards it, and is released only to wait.
class Background {
 public:
  using Owners = std::vector<pybind11::object>;

  /// `on_failure` is given the message of each PartialStep before that is thrown.
  Background(Engine& engine, pybind11::type tensor_type, std::size_t most_bytes_in_flight,
             pybind11::function on_failure);
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background();

  /// Queues the move of `grad` into a ParkedGradient, first waiting for room among the gradients in
  /// flight. False if the two differ in layout or `grad` cannot be read.
  bool park(const pybind11::object& grad, const pybind11::object& parked);
  /// The same as part of `tensor`'s action.
  bool park(TensorUpdate tensor, const pybind11::object& grad, const pybind11::object& parked,
            Owners owners);
  /// Queues a step. Element i of `owners` has the arrays of tensor i.
  void update(std::span<const TensorUpdate> tensors, double grad_multiplier,
              std::vector<Owners> owners);

  /// Waits for the step's work on whatever shares memory with a tensor in these nested containers.
  /// Returns the tensors whose memory it cannot see, or None.
  pybind11::object await_tensors(pybind11::handle args, pybind11::handle kwargs);
  void await_update();
  void await_all();
  [[nodiscard]] bool is_updating() const { return engine_.finished() < last_update_; }

  std::size_t peak_bytes_in_flight = 0;
  double seconds_for_weights = 0;
  double seconds_for_gradients = 0;

 private:
  struct Pending {
    Ticket ticket;
    std::size_t gradient_bytes;
    Owners owners;
  };
  struct Range {
    std::uintptr_t start;
    std::uintptr_t end;
    Ticket ticket;
    /// The largest end of this range and those before it.
    std::uintptr_t reach;
  };

  Ticket submit(std::span<const TensorUpdate> tensors, double grad_multiplier);
  void wait(Ticket ticket, double& seconds);
  void release_finished();
  void scan(TensorReader& reader, pybind11::handle object, Ticket& needed,
            pybind11::object& opaque) const;

  Engine& engine_;
  pybind11::type tensor_type_;
  std::size_t most_bytes_in_flight_;
  pybind11::function on_failure_;
  std::size_t bytes_in_flight_ = 0;
  std::deque<Pending> pending_;
  /// The memory of the last step, by start.
  std::vector<Range> ranges_;
  Ticket last_update_ = 0;
};

}  // namespace hostadam::python
