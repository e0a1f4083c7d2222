#pragma once

#include <pybind11/pybind11.h>

#include <cstddef>
#include <optional>
#include <vector>

#include "hostadam/engine.h"
#include "python/tensor_view.h"

namespace hostadam::python {

/// The views of one step, and a reference to each tensor behind them.
class Batch {
 public:
  /// Takes parallel lists, with torch's per-parameter dictionaries as `states`. Returns the
  /// positions left out because the engine cannot take them as they are.
  std::vector<std::size_t> add(const pybind11::list& weights, const pybind11::list& grads,
                               const pybind11::list& states, const Options& options, bool amsgrad);

  /// Steps without the GIL, then advances each `step`.
  void run(Engine& engine, double grad_multiplier);

 private:
  bool add_one(pybind11::handle weight, pybind11::handle grad, pybind11::handle state,
               const Options& options, bool amsgrad);
  std::optional<TensorView> hold(pybind11::handle tensor);

  TensorReader reader_;
  std::vector<TensorUpdate> updates_;
  std::vector<float*> counters_;
  std::vector<pybind11::object> owners_;

  pybind11::str step_{"step"};
  pybind11::str exp_avg_{"exp_avg"};
  pybind11::str exp_avg_sq_{"exp_avg_sq"};
  pybind11::str max_exp_avg_sq_{"max_exp_avg_sq"};
  pybind11::str remainder_{"remainder"};
  pybind11::str master_{"master"};
};

/// One entry per tensor, empty unless it is dense, on the host and of a dtype that the kernel
/// reads.
std::vector<std::optional<double>> sums_of_squares(Engine& engine, const pybind11::list& tensors);

}  // namespace hostadam::python
