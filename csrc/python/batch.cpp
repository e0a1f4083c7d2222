#include "python/batch.h"

#include <cstdint>

#include "python/background.h"

namespace py = pybind11;

namespace hostadam::python {
namespace {

/// With many small tensors the time goes to cache misses on the objects that describe them.
constexpr std::size_t kAhead = 4;

struct StateKeys {
  PyObject* step = interned("step");
  PyObject* exp_avg = interned("exp_avg");
  PyObject* exp_avg_sq = interned("exp_avg_sq");
  PyObject* exp_avg_int8 = interned("exp_avg_int8");
  PyObject* exp_avg_sq_int8 = interned("exp_avg_sq_int8");
  PyObject* scales = interned("moment_scales");
  PyObject* max_exp_avg_sq = interned("max_exp_avg_sq");
  PyObject* remainder = interned("remainder");
  PyObject* master = interned("master");
};

const StateKeys& keys() {
  static const StateKeys keys;
  return keys;
}

/// DLPack drops the bit that marks a lazily negated view. torch makes those only from the imaginary
/// parts of complex tensors, which have gaps unless there is a single element.
bool is_negated(py::handle tensor) {
  static PyObject* const name = interned("is_neg");
  return tensor.attr(name)().cast<bool>();
}

Batch::Seconds as_tuple(const StepSeconds& seconds) {
  return {seconds.waiting, seconds.copy_in, seconds.update, seconds.copy_out};
}

/// Points `target` at a host tensor of the given type that is laid out like `model`.
template <class T>
bool bind(TensorReader& reader, T*& target, py::handle tensor, DLDataTypeCode code, int bits,
          const TensorView& model) {
  const auto view = reader.read(tensor);
  if (!view) return false;
  target = static_cast<T*>(view->data());
  return view->has_type(code, bits) && view->device() == Location::kHost &&
         view->has_layout_of(model);
}

/// `spans` has its count and its state dtype.
bool bind_moments(TensorReader& reader, Spans& spans, py::handle first, py::handle second,
                  py::handle scales, const TensorView& model) {
  const bool int8 = spans.state_dtype == StateDType::Int8;
  const DLDataTypeCode wide = spans.state_dtype == StateDType::Float32 ? kDLFloat : kDLBfloat;
  const DLDataTypeCode code = int8 ? kDLInt : wide;
  const auto bits = static_cast<int>(8 * element_bytes(spans.state_dtype));
  if (!bind(reader, spans.exp_avg, first, code, bits, model) ||
      !bind(reader, spans.exp_avg_sq, second, code, bits, model)) {
    return false;
  }
  if (!int8) return true;
  const auto view = reader.read(scales);
  return view && bind(reader, spans.moment_scales, scales, kDLInt, 16, *view) && view->is_dense() &&
         view->count() == 2 * ((spans.count + kScaleElements - 1) / kScaleElements);
}

}  // namespace

Batch::Entry Batch::look_up(py::handle weight, py::handle grad, py::handle state,
                            StateDType state_dtype) {
  const StateKeys& key = keys();
  const bool int8 = state_dtype == StateDType::Int8;
  const auto own = [](py::handle object) { return py::reinterpret_borrow<py::object>(object); };
  const auto get = [&](PyObject* name) {
    return own(PyDict_Check(state.ptr()) ? PyDict_GetItem(state.ptr(), name) : nullptr);
  };
  return {.state = own(state),
          .weight = own(weight),
          .grad = own(grad),
          .step = get(key.step),
          .exp_avg = get(int8 ? key.exp_avg_int8 : key.exp_avg),
          .exp_avg_sq = get(int8 ? key.exp_avg_sq_int8 : key.exp_avg_sq),
          .scales = int8 ? get(key.scales) : py::object(),
          .max_exp_avg_sq = get(key.max_exp_avg_sq),
          .master = get(key.master),
          .remainder = get(key.remainder)};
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

bool Batch::read(const Entry& entry, const Options& options, bool amsgrad, StateDType state_dtype) {
  const ParkedGradient* parked = nullptr;
  auto g = reader_.read(entry.grad);
  if (!g && py::isinstance<ParkedGradient>(entry.grad)) {
    parked = entry.grad.cast<const ParkedGradient*>();
    g = reader_.read(parked->tensor);
  }
  const auto w = reader_.read(entry.weight);
  if (!w || !g || !g->is_dense()) return false;
  // The state is laid out like the gradient, and so is the weight unless it is non-contiguous.
  const bool is_strided = !w->has_layout_of(*g);
  const auto device = w->device();
  const auto weight_dtype = w->float_dtype();
  const auto grad_dtype = g->float_dtype();
  if (!device || g->device() != (parked != nullptr ? Location::kHost : device) || !weight_dtype ||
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
  if (parked != nullptr) {
    update.action = parked->holds_weight ? Action::Deliver : Action::Update;
    update.parked = {.data = g->data(), .dtype = *grad_dtype};
    spans.grad = nullptr;
  }
  spans.state_dtype = state_dtype;
  if (!bind_moments(reader_, spans, entry.exp_avg, entry.exp_avg_sq, entry.scales, *g))
    return false;
  if (amsgrad && !bind(reader_, spans.max_exp_avg_sq, entry.max_exp_avg_sq, kDLFloat, 32, *g)) {
    return false;
  }
  const bool split = *weight_dtype == DType::BFloat16 && !entry.master;
  const bool mastered = *weight_dtype != DType::Float32 && !split;
  if (split && !bind(reader_, spans.remainder, entry.remainder, kDLInt, 16, *g)) return false;
  if (mastered && !bind(reader_, spans.master, entry.master, kDLFloat, 32, *g)) return false;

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

  // These may call Python code, after which the views are no longer valid.
  if (spans.count == 1 && parked == nullptr && (is_negated(entry.grad) || is_negated(entry.weight)))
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
                                    StateDType state_dtype) {
  const std::size_t count = weights.size();
  const std::size_t first = entries_.size();
  if (first == 0) {
    entries_.reserve(count);
    updates_.reserve(count);
  }
  for (std::size_t i = 0; i < count; ++i)
    entries_.push_back(look_up(weights[i], grads[i], states[i], state_dtype));

  std::vector<std::size_t> left_out;
  for (std::size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) {
      for (const py::handle tensor : entries_[first + i + kAhead].all()) prefetch_tensor(tensor);
    }
    if (!read(entries_[first + i], options, amsgrad, state_dtype)) left_out.push_back(i);
  }
  return left_out;
}

Batch::Seconds Batch::run(Engine& engine, double grad_multiplier) {
  StepSeconds seconds;
  {
    const py::gil_scoped_release release;
    seconds = engine.step(updates_, grad_multiplier);
  }
  advance();
  return as_tuple(seconds);
}

Batch::Seconds Batch::run_piece(Engine& engine, double grad_multiplier, std::size_t index,
                                std::size_t start, py::handle copy, bool clear_grad) {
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
  return as_tuple(engine.step({&piece, 1}, grad_multiplier));
}

void Batch::submit(Background& background, double grad_multiplier,
                   const std::vector<std::size_t>& order) {
  std::vector<TensorUpdate> ordered;
  std::vector<Background::Owners> owners;
  for (const std::size_t i : order) {
    ordered.push_back(updates_.at(i));
    owners.push_back(entries_[i].arrays());
  }
  background.update(ordered, grad_multiplier, std::move(owners));
  advance();
}

bool Batch::submit_early(Background& background, const py::object& parked) {
  const Entry& entry = entries_.at(0);
  updates_.at(0).action = Action::UpdateEarly;
  return background.park(updates_[0], entry.grad, parked, entry.arrays());
}

void Batch::advance() {
  for (std::size_t i = 0; i < updates_.size(); ++i) {
    if (float* const* value = std::get_if<float*>(&counters_[i])) {
      **value = static_cast<float>(updates_[i].step);
    } else {
      std::get<py::handle>(counters_[i])[py::handle(keys().step)] = updates_[i].step;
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

void convert_int8(const py::tuple& wide, const py::tuple& narrow, bool to_int8) {
  TensorReader reader;
  const auto model = reader.read(wide[0]);
  Spans floats{.count = model ? model->count() : 0};
  Spans bytes{.count = floats.count, .state_dtype = StateDType::Int8};
  if (!model || !model->is_dense() || !bind_moments(reader, floats, wide[0], wide[1], {}, *model) ||
      !bind_moments(reader, bytes, narrow[0], narrow[1], narrow[2], *model)) {
    throw py::value_error("the moments to convert differ in layout or have the wrong dtypes");
  }
  const Kernel kernel;
  const py::gil_scoped_release release;
  kernel.convert_moments(to_int8 ? floats : bytes, to_int8 ? bytes : floats);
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
