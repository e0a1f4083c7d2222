#include "python/batch.h"

#include <cstdint>

#include "python/background.h"

namespace py = pybind11;

namespace hostadam::python {
namespace {

/// With many small tensors the time goes to cache misses on the objects that describe them.
constexpr std::size_t kAhead = 4;

/// An fp32 `step` tensor stops counting here, so Python replaces it with an fp64 one.
constexpr double kMostFloatSteps = 0x1p24;

PyObject* step_key() {
  static PyObject* const key = interned("step");
  return key;
}

/// DLPack drops the bit that marks a lazily negated view. torch makes those only from the imaginary
/// parts of complex tensors, which are non-contiguous unless there is a single element.
bool is_negated(py::handle tensor) {
  static PyObject* const name = interned("is_neg");
  return tensor.attr(name)().cast<bool>();
}

Batch::Seconds as_tuple(const StepSeconds& seconds) {
  return {seconds.waiting, seconds.copy_in, seconds.update, seconds.copy_out};
}

}  // namespace

Batch::Entry::Entry(py::object weight_tensor, py::object gradient, py::object state_dict)
    : weight(std::move(weight_tensor)),
      grad(std::move(gradient)),
      state(std::move(state_dict)),
      step(py::reinterpret_borrow<py::object>(
          PyDict_Check(state.ptr()) ? PyDict_GetItem(state.ptr(), step_key()) : nullptr)),
      arrays(state) {}

std::vector<py::object> Batch::Entry::owners() const {
  std::vector<py::object> found{weight, grad};
  found.insert(found.end(), arrays.begin(), arrays.end());
  return found;
}

void Batch::Entry::prefetch() const {
  for (const py::handle tensor : {py::handle(weight), py::handle(grad), py::handle(step)}) {
    prefetch_tensor(tensor);
  }
  for (const py::object& tensor : arrays) {
    if (tensor) prefetch_tensor(tensor);
  }
}

std::optional<double> Batch::read_step(const Entry& entry, Counter& counter) {
  double steps = -1;
  if (entry.step && PyLong_CheckExact(entry.step.ptr())) {
    int overflow = 0;
    counter = entry.state;
    steps = static_cast<double>(PyLong_AsLongLongAndOverflow(entry.step.ptr(), &overflow));
  } else if (const auto view = reader_.read(entry.step);
             view && view->device() == Location::kHost && view->count() == 1) {
    if (view->has_type(kDLFloat, 32)) {
      steps = *counter.emplace<float*>(static_cast<float*>(view->data()));
      if (steps >= kMostFloatSteps) return std::nullopt;
    } else if (view->has_type(kDLFloat, 64)) {
      steps = *counter.emplace<double*>(static_cast<double*>(view->data()));
    }
  }
  return steps >= 0 && steps < 0x1p62 ? std::optional(steps) : std::nullopt;
}

std::vector<Dimension> Batch::strided_layout(py::handle weight, py::handle grad) {
  if (!takes_strided_) return {};
  const auto w = reader_.read(weight);
  const auto g = reader_.read(grad);
  if (!w || !g || w->device() != Location::kHost || w->is_dense() || !g->is_dense()) return {};
  std::vector<Dimension> layout = w->layout_in_order_of(*g);
  if (is_negated(weight)) layout.clear();
  return layout;
}

bool Batch::read(const Entry& entry, const Options& options, bool amsgrad, Precision precision,
                 bool is_whole) {
  GradientBuffer* buffer = nullptr;
  auto g = reader_.read(entry.grad);
  if (!g && py::isinstance<GradientBuffer>(entry.grad)) {
    buffer = entry.grad.cast<GradientBuffer*>();
    g = reader_.read(buffer->tensor());
  }
  const auto w = reader_.read(entry.weight);
  if (!w || !g || !g->is_dense()) return false;
  // The state is laid out like the gradient, and so is the weight unless it is non-contiguous.
  const bool is_strided = !w->has_layout_of(*g);
  const auto device = w->device();
  const auto weight_dtype = w->float_dtype();
  const auto grad_dtype = g->float_dtype();
  if (!device || g->device() != (buffer != nullptr ? Location::kHost : device) || !weight_dtype ||
      !grad_dtype)
    return false;

  TensorUpdate update{.spans = {.count = w->count(),
                                .weight = w->data(),
                                .weight_dtype = *weight_dtype,
                                .grad = g->data(),
                                .grad_dtype = *grad_dtype},
                      .options = options,
                      .location = reader_.location_on(*device)};

  Spans& spans = update.spans;
  if (buffer != nullptr) {
    update.grad_multiplier = buffer->scale();
    update.offloaded = {.data = g->data(), .dtype = *grad_dtype};
    spans.grad = nullptr;
  }
  if (is_whole) precision = precision_for(spans.count, precision);
  if (!entry.arrays.bind(reader_, spans, amsgrad, precision, *g)) return false;

  Counter counter;
  const auto steps = read_step(entry, counter);
  if (!steps) return false;
  update.step = static_cast<std::int64_t>(*steps) + 1;

  // These may call Python code, after which the views are no longer valid.
  if (spans.count == 1 && buffer == nullptr && (is_negated(entry.grad) || is_negated(entry.weight)))
    return false;
  if (is_strided) {
    update.weight_layout = layouts_.emplace_back(strided_layout(entry.weight, entry.grad));
    if (update.weight_layout.empty()) return false;
  }

  updates_.push_back(update);
  counters_.push_back(counter);
  return true;
}

std::vector<std::size_t> Batch::add(const py::list& weights, const py::list& grads,
                                    const py::list& states, const Options& options, bool amsgrad,
                                    Precision precision, bool are_whole) {
  const std::size_t count = weights.size();
  const std::size_t first = entries_.size();
  if (first == 0) {
    entries_.reserve(count);
    updates_.reserve(count);
  }
  for (std::size_t i = 0; i < count; ++i) entries_.emplace_back(weights[i], grads[i], states[i]);

  std::vector<std::size_t> left_out;
  for (std::size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) entries_[first + i + kAhead].prefetch();
    if (!read(entries_[first + i], options, amsgrad, precision, are_whole)) {
      left_out.push_back(i);
    } else if (!left_out.empty()) {
      entries_[first + i - left_out.size()] = std::move(entries_[first + i]);
    }
  }
  entries_.erase(entries_.end() - std::ssize(left_out), entries_.end());
  return left_out;
}

Batch::Seconds Batch::run(Engine& engine, double grad_multiplier) {
  return step(engine, updates_, grad_multiplier);
}

Batch::Seconds Batch::step(Engine& engine, std::span<const TensorUpdate> parts,
                           double grad_multiplier) {
  StepSeconds seconds;
  {
    const py::gil_scoped_release release;
    seconds = engine.step(parts, grad_multiplier);
  }
  advance();
  return as_tuple(seconds);
}

std::vector<TensorUpdate> Batch::cut(const std::vector<Segment>& segments, bool clear_grad) {
  std::vector<TensorUpdate> parts;
  parts.reserve(segments.size());
  for (const auto& [index, start, count, target] : segments) {
    TensorUpdate& part = parts.emplace_back(updates_.at(index));
    if (start > part.spans.count || count > part.spans.count - start) {
      throw py::value_error("a segment lies outside its parameter");
    }
    part.spans = part.spans.slice(start, count);
    part.spans.clear_grad = clear_grad;
    if (target.is_none()) continue;
    const auto view = reader_.read(target);
    const auto dtype = view ? view->float_dtype() : std::nullopt;
    const auto device = view ? view->device() : std::nullopt;
    if (!view || !dtype || !device || !view->is_dense() || view->count() != count) {
      throw py::value_error("a weight's copy must be a contiguous tensor of floats that fits it");
    }
    part.spans.copy = view->data();
    part.spans.copy_dtype = *dtype;
    part.location = reader_.location_on(*device);
  }
  return parts;
}

Batch::Seconds Batch::run_segments(Engine& engine, double grad_multiplier,
                                   const std::vector<Segment>& segments, bool clear_grad) {
  const std::vector<TensorUpdate> parts = cut(segments, clear_grad);
  return step(engine, parts, grad_multiplier);
}

void Batch::submit_segments(Background& background, double grad_multiplier,
                            const std::vector<Segment>& segments, bool clear_grad) {
  const std::vector<TensorUpdate> parts = cut(segments, clear_grad);
  std::vector<Background::Owners> owners;
  owners.reserve(segments.size());
  for (const auto& [index, start, count, target] : segments) {
    owners.emplace_back(entries_[index].owners()).push_back(target);
  }
  background.update(parts, grad_multiplier, std::move(owners));
  advance();
}

void Batch::submit(Background& background, double grad_multiplier,
                   const std::vector<std::size_t>& order) {
  std::vector<TensorUpdate> ordered;
  std::vector<Background::Owners> owners;
  for (const std::size_t i : order) {
    ordered.push_back(updates_.at(i));
    owners.push_back(entries_[i].owners());
  }
  background.update(ordered, grad_multiplier, std::move(owners));
  advance();
}

void Batch::advance() {
  for (std::size_t i = 0; i < updates_.size(); ++i) {
    if (float* const* value = std::get_if<float*>(&counters_[i])) {
      **value = static_cast<float>(updates_[i].step);
    } else if (double* const* wide = std::get_if<double*>(&counters_[i])) {
      **wide = static_cast<double>(updates_[i].step);
    } else {
      std::get<py::handle>(counters_[i])[py::handle(step_key())] = updates_[i].step;
    }
  }
}

std::size_t Batch::elements() const {
  std::size_t total = 0;
  for (const TensorUpdate& update : updates_) total += update.spans.count;
  return total;
}

py::list Batch::weights() const {
  py::list weights;
  for (const Entry& entry : entries_) weights.append(entry.weight);
  return weights;
}

py::list Batch::grads() const {
  py::list grads;
  for (const Entry& entry : entries_) grads.append(entry.grad);
  return grads;
}

std::pair<py::list, py::list> with_gradients(const py::iterable& params) {
  const py::tuple all(params);
  static PyObject* const name = interned("grad");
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
