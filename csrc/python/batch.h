#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <cstddef>
#include <optional>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "hostadam/engine.h"
#include "python/tensor_view.h"

namespace hostadam::python {

class Background;

/// The views of one step, and a reference to each tensor behind them.
class Batch {
 public:
  /// The seconds of StepSeconds, in its order. A tuple costs less to return than an object.
  using Seconds = std::tuple<double, double, double, double>;

  /// A batch that `takes_strided` also takes non-contiguous CPU weights, but can only run().
  explicit Batch(bool takes_strided = false) : takes_strided_(takes_strided) {}

  /// Takes parallel lists, with torch's per-parameter dictionaries as `states`. Returns the
  /// positions left out because the engine cannot take them as they are. A gradient may be a
  /// ParkedGradient.
  std::vector<std::size_t> add(const pybind11::list& weights, const pybind11::list& grads,
                               const pybind11::list& states, const Options& options, bool amsgrad,
                               StateDType state_dtype);
  /// Whether `weight` is non-contiguous, and add() would take it as it is beside this gradient.
  bool takes_as_strided(pybind11::handle weight, pybind11::handle grad) {
    return !strided_layout(weight, grad).empty();
  }

  /// Steps every tensor without the GIL, then calls advance().
  Seconds run(Engine& engine, double grad_multiplier);
  /// Steps the part of tensor `index` that begins at `start` and is as long as `copy`, which
  /// receives the new weights too.
  Seconds run_piece(Engine& engine, double grad_multiplier, std::size_t index, std::size_t start,
                    pybind11::handle copy, bool clear_grad);
  /// Leaves the step to the background in the given order of positions, then calls advance(). This
  /// and submit_early() are for a batch that has left nothing out.
  void submit(Background& background, double grad_multiplier,
              const std::vector<std::size_t>& order);
  /// For a batch of one: updates its state in the background, and leaves the weight in `parked`.
  /// False if that is unfit for the gradient.
  bool submit_early(Background& background, const pybind11::object& parked);
  /// Counts the step in each tensor's state.
  void advance();
  [[nodiscard]] std::size_t elements() const;
  /// Of every tensor that was added, in order.
  [[nodiscard]] pybind11::list weights() const;
  [[nodiscard]] pybind11::list grads() const;

 private:
  /// One parameter's tensors. What its state lacks is null.
  struct Entry {
    pybind11::object state, weight, grad, step, exp_avg, exp_avg_sq, scales, max_exp_avg_sq, master,
        remainder;

    /// What the engine reads or writes.
    [[nodiscard]] std::vector<pybind11::object> arrays() const {
      return {weight, grad, exp_avg, exp_avg_sq, scales, max_exp_avg_sq, master, remainder};
    }
    [[nodiscard]] std::array<pybind11::handle, 9> all() const {
      return {weight, grad, step, exp_avg, exp_avg_sq, scales, max_exp_avg_sq, master, remainder};
    }
  };

  [[nodiscard]] static Entry look_up(pybind11::handle weight, pybind11::handle grad,
                                     pybind11::handle state, StateDType state_dtype);
  /// Empty unless takes_as_strided().
  std::vector<Dimension> strided_layout(pybind11::handle weight, pybind11::handle grad);
  bool read(const Entry& entry, const Options& options, bool amsgrad, StateDType state_dtype);

  bool takes_strided_;
  TensorReader reader_;
  std::vector<Entry> entries_;
  std::vector<TensorUpdate> updates_;
  /// The value of a `step` tensor, or else the state that holds an int, as DeepSpeed's do.
  std::vector<std::variant<float*, pybind11::handle>> counters_;
  /// What each `weight_layout` views. Moving a vector leaves its elements where they are.
  std::vector<std::vector<Dimension>> layouts_;
};

/// Converts between fp32 moments and int8 ones with their scales. All are dense and on the host,
/// and the four moments have one layout.
void convert_int8(const pybind11::tuple& wide, const pybind11::tuple& narrow, bool to_int8);

/// The parameters that have a gradient, and those gradients.
std::pair<pybind11::list, pybind11::list> with_gradients(const pybind11::iterable& params);

/// One entry per tensor, empty unless it is dense, on the host and of a dtype that the kernel
/// reads.
std::vector<std::optional<double>> sums_of_squares(Engine& engine, const pybind11::list& tensors);

}  // namespace hostadam::python
