#include "python/batch.h"

#include <cstdint>

namespace py = pybind11;

namespace hostadam::python {
namespace {

/// With many small tensors the time goes to cache misses on the objects that describe them.
constexpr std::size_t kAhead = 4;

}  // namespace

Batch::Entry Batch::look_up(py::handle weight, py::handle grad, py::handle state) const {
  const auto own = [](py::handle object) { return py::reinterpret_borrow<py::object>(object); };
  const auto get = [&](const py::str& key) {
    return own(PyDict_Check(state.ptr()) ? PyDict_GetItem(state.ptr(), key.ptr()) : nullptr);
  };
  return {.state = own(state),
          .weight = own(weight),
          .grad = own(grad),
          .step = get(step_),
          .exp_avg = get(exp_avg_),
          .exp_avg_sq = get(exp_avg_sq_),
          .max_exp_avg_sq = get(max_exp_avg_sq_),
          .master = get(master_),
          .remainder = get(remainder_)};
}

bool Batch::read(const Entry& entry, const Options& options, bool amsgrad) {
  const auto g = reader_.read(entry.grad);
  const auto w = reader_.read(entry.weight);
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

  const auto bind = [&]<class T>(T*& target, py::handle tensor) {
    const auto view = reader_.read(tensor);
    if (!view) return false;
    target = static_cast<T*>(view->data());
    return view->has_type(std::is_integral_v<T> ? kDLInt : kDLFloat, 8 * sizeof(T)) &&
           view->device() == Location::kHost && view->has_layout_of(*w);
  };
  Spans& spans = update.spans;
  if (!bind(spans.exp_avg, entry.exp_avg) || !bind(spans.exp_avg_sq, entry.exp_avg_sq))
    return false;
  if (amsgrad && !bind(spans.max_exp_avg_sq, entry.max_exp_avg_sq)) return false;
  if (*weight_dtype != DType::Float32) {
    const bool split = *weight_dtype == DType::BFloat16 && !entry.master;
    if (!(split ? bind(spans.remainder, entry.remainder) : bind(spans.master, entry.master)))
      return false;
  }

  double steps = -1;
  decltype(counters_)::value_type counter = entry.state;
  if (entry.step && PyLong_CheckExact(entry.step.ptr())) {
    int overflow = 0;
    steps = static_cast<double>(PyLong_AsLongLongAndOverflow(entry.step.ptr(), &overflow));
  } else if (const auto step = reader_.read(entry.step); step && step->has_type(kDLFloat, 32) &&
                                                         step->device() == Location::kHost &&
                                                         step->count() == 1) {
    counter = static_cast<float*>(step->data());
    steps = *std::get<float*>(counter);
  }
  const bool is_count = steps >= 0 && steps < 0x1p62;
  if (!is_count) return false;
  update.step = static_cast<std::int64_t>(steps) + 1;

  // DLPack drops the bit that marks a lazily negated view. torch makes those only from the
  // imaginary parts of complex tensors, which have gaps unless there is a single element.
  if (spans.count == 1 && entry.grad.attr("is_neg")().cast<bool>()) return false;

  updates_.push_back(update);
  counters_.push_back(counter);
  return true;
}

std::vector<std::size_t> Batch::add(const py::list& weights, const py::list& grads,
                                    const py::list& states, const Options& options, bool amsgrad) {
  const std::size_t count = weights.size();
  const std::size_t first = entries_.size();
  if (first == 0) {
    entries_.reserve(count);
    updates_.reserve(count);
  }
  for (std::size_t i = 0; i < count; ++i)
    entries_.push_back(look_up(weights[i], grads[i], states[i]));

  std::vector<std::size_t> left_out;
  for (std::size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      for (const py::handle tensor : entries_[first + i + kAhead].all()) prefetch_tensor(tensor);
    }
    if (!read(entries_[first + i], options, amsgrad)) left_out.push_back(i);
  }
  return left_out;
}

void Batch::run(Engine& engine, double grad_multiplier) {
  {
    const py::gil_scoped_release release;
    engine.step(updates_, grad_multiplier);
  }
  advance();
}

void Batch::run_piece(Engine& engine, double grad_multiplier, std::size_t index, std::size_t start,
                      py::handle copy, bool clear_grad) {
  TensorUpdate piece = updates_.at(index);
  const auto view = reader_.read(copy);
  const auto dtype = view ? view->float_dtype() : std::nullopt;
  if (!view || !dtype || !view->is_dense() || view->device() != Location::kHost ||
      start + view->count() > piece.spans.count) {
    throw py::value_error("a weight's copy must be a contiguous CPU tensor of floats that fits it");
  }
  piece.spans = piece.spans.slice(start, view->count());
  piece.spans.copy = view->data();
  piece.spans.copy_dtype = *dtype;
  piece.spans.clear_grad = clear_grad;
  const py::gil_scoped_release release;
  engine.step({&piece, 1}, grad_multiplier);
}

void Batch::advance() {
  for (std::size_t i = 0; i < updates_.size(); ++i) {
    if (float* const* value = std::get_if<float*>(&counters_[i])) {
      **value = static_cast<float>(updates_[i].step);
    } else {
      std::get<py::handle>(counters_[i])[step_] = updates_[i].step;
    }
  }
}

std::size_t Batch::elements() const {
  std::size_t total = 0;
  for (const TensorUpdate& update : updates_) total += update.spans.count;
  return total;
}

std::pair<py::list, py::list> with_gradients(const py::iterable& params) {
  const py::tuple all(params);
  const auto name = py::reinterpret_steal<py::str>(PyUnicode_InternFromString("grad"));
  std::pair<py::list, py::list> found;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (i + kAhead < all.size()) prefetch_tensor(all[i + kAhead]);
    const py::object grad = all[i].attr(name);
    if (grad.is_none()) continue;
    found.first.append(all[i]);
    found.second.append(grad);
  }
  return found;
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
