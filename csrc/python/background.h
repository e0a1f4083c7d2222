#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "engine/address_index.h"
#include "engine/byte_budget.h"
#include "hostadam/engine.h"
#include "python/gradient_buffer.h"
#include "python/tensor_view.h"

namespace hostadam::python {

/// What is to be done as a gradient arrives on the host.
struct Arrival {
  bool takes_sum = false;
  /// If set, a bf16 sum is rounded stochastically.
  std::optional<std::uint64_t> noise_key;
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

  /// For EngineConfig::on_progress. It has Python's main thread release the tensors of finished
  /// work at its next bytecode, so that a gradient's GPU memory is free as soon as it has been
  /// copied.
  static void schedule_release();

  /// Queues the addition of `grad` to a GradientBuffer, after waiting for room among the gradients
  /// in flight. Returns false if the two differ in layout or `grad` cannot be read.
  bool offload(const pybind11::object& grad, const pybind11::object& buffer,
               const Arrival& arrival);
  /// Does the same as a part of `tensor`'s action.
  bool offload(TensorUpdate tensor, const pybind11::object& grad, const pybind11::object& buffer,
               const Arrival& arrival, Owners owners);
  /// Queues a step. Element i of `owners` has the arrays of tensor i.
  void update(std::span<const TensorUpdate> tensors, double grad_multiplier,
              std::vector<Owners> owners);

  /// Waits for the step's work on whatever shares memory with a tensor in these nested containers.
  /// Returns the tensors whose memory it cannot see, or None.
  pybind11::object await_tensors(pybind11::handle args, pybind11::handle kwargs);
  void await_gradient(const GradientBuffer& buffer) {
    wait(buffer.ticket(), seconds_for_gradients);
  }
  void await_update();
  void await_all();
  [[nodiscard]] bool is_updating() const { return engine_.finished() < last_update_; }

  [[nodiscard]] std::size_t peak_bytes_in_flight() const { return budget_.peak_bytes(); }

  double seconds_for_weights = 0;
  double seconds_for_gradients = 0;

 private:
  struct Pending {
    Ticket ticket;
    std::size_t gradient_bytes;
    Owners owners;
  };

  Ticket submit(std::span<const TensorUpdate> tensors, double grad_multiplier);
  void wait(Ticket ticket, double& seconds);
  void take_finished(std::vector<Pending>& finished);
  void release_finished();
  void scan(TensorReader& reader, pybind11::handle object, std::size_t& needed,
            pybind11::object& opaque) const;

  Engine& engine_;
  pybind11::type tensor_type_;
  ByteBudget budget_;
  pybind11::function on_failure_;
  std::deque<Pending> pending_;
  /// It has the memory of the last step, whose jobs follow the ticket `before_update_`.
  AddressIndex index_;
  Ticket before_update_ = 0;
  Ticket last_update_ = 0;
};

}  // namespace hostadam::python
