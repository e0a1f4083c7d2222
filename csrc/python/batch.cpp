#include "python/batch.h"

#include <cstdint>

namespace py = pybind11;

namespace hostadam::python {

std::optional<TensorView> Batch::hold(py::handle tensor) {
  owners_.push_back(py::reinterpret_borrow<py::object>(tensor));
  return reader_.read(tensor);
}

bool Batch::add_one(py::handle weight, py::handle grad, py::handle state, const Options& options,
                    bool amsgrad) {
  if (!PyDict_Check(state.ptr())) return false;
  const auto lookup = [&](const py::str& key) { return PyDict_GetItem(state.ptr(), key.ptr()); };

  const auto g = hold(grad);
  const auto w = hold(weight);
  if (!w || !g || !w->is_dense() || !g->has_layout_of(*w)) return false;
  const auto device = w->device();
  const auto weight_dtype = w->float_dtype();
  const auto grad_dtype = g->float_dtype();
  if (!device || g->device() != device || !weight_dtype || !grad_dtype) return false;

  TensorUpdate update{.spans = {.count = w->count(),
                                .weight = w->data(),
                                .weight_dtype = *weight_dtype,
                                .grad = g->data(),
                                .grad_dtype = *grad_dtype},
                      .options = options,
                      .location = {.device = *device}};
  if (*device != Location::kHost) update.location.stream = reader_.current_stream(*device);

  const auto bind = [&]<class T>(T*& target, const py::str& key) {
    const auto view = hold(lookup(key));
    if (!view) return false;
    target = static_cast<T*>(view->data());
    return view->has_type(std::is_integral_v<T> ? kDLInt : kDLFloat, 8 * sizeof(T)) &&
           view->device() == Location::kHost && view->has_layout_of(*w);
  };
  Spans& spans = update.spans;
  if (!bind(spans.exp_avg, exp_avg_) || !bind(spans.exp_avg_sq, exp_avg_sq_)) return false;
  if (amsgrad && !bind(spans.max_exp_avg_sq, max_exp_avg_sq_)) return false;
  if (*weight_dtype != DType::Float32) {
    const bool split = *weight_dtype == DType::BFloat16 && lookup(master_) == nullptr;
    if (!(split ? bind(spans.remainder, remainder_) : bind(spans.master, master_))) return false;
  }

  const auto step = hold(lookup(step_));
  if (!step || !step->has_type(kDLFloat, 32) || step->device() != Location::kHost ||
      step->count() != 1) {
    return false;
  }
  auto* counter = static_cast<float*>(step->data());
  const bool is_count = *counter >= 0.0F && *counter < 0x1p62F;
  if (!is_count) return false;
  update.step = static_cast<std::int64_t>(*counter) + 1;

  updates_.push_back(update);
  counters_.push_back(counter);
  return true;
}

std::vector<std::size_t> Batch::add(const py::list& weights, const py::list& grads,
                                    const py::list& states, const Options& options, bool amsgrad) {
  if (updates_.empty()) updates_.reserve(weights.size());
  std::vector<std::size_t> left_out;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (!add_one(weights[i], grads[i], states[i], options, amsgrad)) left_out.push_back(i);
  }
  return left_out;
}

void Batch::run(Engine& engine, double grad_multiplier) {
  const py::gil_scoped_release release;
  engine.step(updates_, grad_multiplier);
  for (std::size_t i = 0; i < updates_.size(); ++i) {
    *counters_[i] = static_cast<float>(updates_[i].step);
  }
}

std::vector<std::optional<double>> sums_of_squares(Engine& engine, const py::list& tensors) {
  const py::tuple owners(tensors);
  TensorReader reader;
  std::vector<HostGradient> gradients;
  std::vector<std::size_t> positions;
  for (std::size_t i = 0; i < owners.size(); ++i) {
    const auto view = reader.read(owners[i]);
    const auto dtype = view ? view->float_dtype() : std::nullopt;
    if (!view || !dtype || view->device() != Location::kHost || !view->is_dense()) continue;
    gradients.push_back({.data = view->data(), .dtype = *dtype, .count = view->count()});
    positions.push_back(i);
  }

  std::vector<std::optional<double>> result(owners.size());
  const py::gil_scoped_release release;
  const std::vector<double> sums = engine.sums_of_squares(gradients);
  for (std::size_t k = 0; k < sums.size(); ++k) result[positions[k]] = sums[k];
  return result;
}

}  // namespace hostadam::python
