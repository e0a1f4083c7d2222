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

/// Keeps tensors alive while the engine works on them in the background, and makes their other
/// users wait. Each optimizer has its own, and the static functions act on all of the process's.
/// The GIL guards it, and is released only to wait.
class Background {
 public:
  using Owners = std::vector<pybind11::object>;

  /// `on_failure` is given the message of each PartialStep before that is thrown.
  Background(Engine& engine, pybind11::type tensor_type, pybind11::function on_failure);
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background();

  /// For EngineConfig::on_progress. It has Python's main thread release the tensors of finished
  /// work at its next bytecode, so that a gradient's GPU memory is free as soon as it has been
  /// copied.
  static void schedule_release();

  /// Waits for the steps' work on whatever shares memory with a tensor in these nested containers.
  /// Returns the tensors whose memory it cannot see, or None.
  static pybind11::object await_tensors(pybind11::handle args, pybind11::handle kwargs);
  static void await_every_update();
  /// Also waits for the gradients that are on their way to the host.
  static void await_everything();
  [[nodiscard]] static bool is_any_updating();

  /// Sets how many bytes of gradients may be in flight when another is added. None may be now.
  void limit_bytes_in_flight(std::size_t most_bytes) { budget_ = ByteBudget(most_bytes); }
  /// Queues the addition of `grad` to a GradientBuffer, after waiting for room among the process's
  /// gradients in flight. With `noise_key`, a bf16 sum is rounded stochastically. Returns false if
  /// the two differ in layout or `grad` cannot be read.
  bool offload(const pybind11::object& grad, const pybind11::object& buffer, bool takes_sum,
               std::optional<std::uint64_t> noise_key);
  /// Queues a step. Element i of `owners` has the arrays of tensor i, whose storages are held too.
  void update(std::span<const TensorUpdate> tensors, double grad_multiplier,
              std::vector<Owners> owners);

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

  void make_room_for(std::size_t gradient_bytes);
  Ticket submit(std::span<const TensorUpdate> tensors, double grad_multiplier);
  void wait(Ticket ticket, double& seconds);
  void take_finished(std::vector<Pending>& finished);
  void release_finished();
  void scan(TensorReader& reader, pybind11::handle object, std::size_t& needed,
            pybind11::object& opaque) const;

  Engine& engine_;
  pybind11::type tensor_type_;
  ByteBudget budget_{SIZE_MAX};
  pybind11::function on_failure_;
  std::deque<Pending> pending_;
  /// It has the memory of the last step, whose jobs follow the ticket `before_update_`.
  AddressIndex index_;
  Ticket before_update_ = 0;
  Ticket last_update_ = 0;
};

}  // namespace hostadam::python
