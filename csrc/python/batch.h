#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <variant>
#include <vector>

#include "hostadam/engine.h"
#include "python/state_arrays.h"
#include "python/tensor_view.h"

namespace hostadam::python {

class Background;

/// The views of one step, and a reference to each tensor behind them.
class Batch {
 public:
  /// The seconds of StepSeconds, in its order. A tuple costs less to return than an object.
  using Seconds = std::tuple<double, double, double, double>;
  /// A part of one tensor: its position in the batch, the first element, the number of elements,
  /// and None or a tensor on any device that also receives the new weights.
  using Segment = std::tuple<std::size_t, std::size_t, std::size_t, pybind11::object>;

  /// A batch that `takes_strided` also takes non-contiguous CPU weights, but can only run().
  explicit Batch(bool takes_strided = false) : takes_strided_(takes_strided) {}

  /// Takes parallel lists, with torch's per-parameter dictionaries as `states`. Returns the
  /// positions left out because the engine cannot take them as they are. A gradient may be a
  /// GradientBuffer. If the weights `are_whole`, each gets the precision for its size. Otherwise
  /// the caller has chosen it, since the size of a shard says nothing.
  std::vector<std::size_t> add(const pybind11::list& weights, const pybind11::list& grads,
                               const pybind11::list& states, const Options& options, bool amsgrad,
                               Precision precision, bool are_whole);
  /// Whether `weight` is non-contiguous, and add() would take it as it is beside this gradient.
  bool takes_as_strided(pybind11::handle weight, pybind11::handle grad) {
    return !strided_layout(weight, grad).empty();
  }

  /// Steps every tensor without the GIL, then calls advance().
  Seconds run(Engine& engine, double grad_multiplier);
  /// Does the same in segments of fp32 tensors on the host.
  Seconds run_segments(Engine& engine, double grad_multiplier, const std::vector<Segment>& segments,
                       bool clear_grad);
  /// Leaves the same work to the background, in the order given, then calls advance().
  void submit_segments(Background& background, double grad_multiplier,
                       const std::vector<Segment>& segments, bool clear_grad);
  /// Leaves the step to the background in the given order of positions, then calls advance().
  void submit(Background& background, double grad_multiplier,
              const std::vector<std::size_t>& order);
  [[nodiscard]] std::size_t elements() const;
  /// These list the tensors that the batch has taken, in order.
  [[nodiscard]] pybind11::list weights() const;
  [[nodiscard]] pybind11::list grads() const;

 private:
  /// One parameter's tensors.
  struct Entry {
    Entry(pybind11::object weight_tensor, pybind11::object gradient, pybind11::object state_dict);

    /// Returns everything that the engine reads or writes.
    [[nodiscard]] std::vector<pybind11::object> owners() const;
    void prefetch() const;

    pybind11::object weight, grad, state, step;
    StateArrays arrays;
  };
  /// The value of a `step` tensor, or else the state that holds an int, as DeepSpeed's do.
  using Counter = std::variant<float*, double*, pybind11::handle>;

  Seconds step(Engine& engine, std::span<const TensorUpdate> parts, double grad_multiplier);
  /// Counts the step in each tensor's state.
  void advance();
  /// Returns how many steps the state has counted, if the count can be advanced in place.
  std::optional<double> read_step(const Entry& entry, Counter& counter);
  std::vector<TensorUpdate> cut(const std::vector<Segment>& segments, bool clear_grad);
  /// Empty unless takes_as_strided().
  std::vector<Dimension> strided_layout(pybind11::handle weight, pybind11::handle grad);
  bool read(const Entry& entry, const Options& options, bool amsgrad, Precision precision,
            bool is_whole);

  bool takes_strided_;
  TensorReader reader_;
  std::vector<Entry> entries_;
  std::vector<TensorUpdate> updates_;
  std::vector<Counter> counters_;
  /// What each `weight_layout` views. Moving a vector leaves its elements where they are.
  std::vector<std::vector<Dimension>> layouts_;
};

/// The parameters that have a gradient, and those gradients.
std::pair<pybind11::list, pybind11::list> with_gradients(const pybind11::iterable& params);

/// One entry per tensor, empty unless it is dense, on the host and of a dtype that the kernel
/// reads.
std::vector<std::optional<double>> sums_of_squares(Engine& engine, const pybind11::list& tensors);

}  // namespace hostadam::python
