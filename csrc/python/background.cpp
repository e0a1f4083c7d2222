#include "python/background.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "engine/stopwatch.h"
#include "hostadam/errors.h"

namespace py = pybind11;

namespace hostadam::python {

Background::Background(Engine& engine, py::type tensor_type, std::size_t most_bytes_in_flight,
                       py::function on_failure)
    : engine_(engine),
      tensor_type_(std::move(tensor_type)),
      most_bytes_in_flight_(most_bytes_in_flight),
      on_failure_(std::move(on_failure)) {}

Background::~Background() {
  try {
    if (!pending_.empty()) engine_.wait(pending_.back().ticket);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell
  }
}

bool Background::park(const py::object& grad, const py::object& parked) {
  return park({.spans = {}, .options = {}, .location = {}, .action = Action::Park}, grad, parked,
              {grad});
}

bool Background::park(TensorUpdate tensor, const py::object& grad, const py::object& parked,
                      Owners owners) {
  auto& place = parked.cast<ParkedGradient&>();
  TensorReader reader;
  const auto to = reader.read(place.tensor);
  const auto from = reader.read(grad);
  if (!to || !from || !from->has_layout_of(*to)) return false;
  const auto device = from->device();
  const auto to_dtype = to->float_dtype();
  const auto from_dtype = from->float_dtype();
  if (!device || !to_dtype || !from_dtype) return false;

  tensor.spans.count = from->count();
  tensor.spans.grad = from->data();
  tensor.spans.grad_dtype = *from_dtype;
  tensor.location = reader.location_on(*device);
  tensor.parked = {.data = to->data(),
                   .dtype = *to_dtype,
                   .accumulate = place.accumulate,
                   .sum_of_squares = place.has_sum ? &place.sum_of_squares : nullptr};
  const std::size_t bytes = from->extent_bytes();
  owners.push_back(parked);

  release_finished();
  while (bytes_in_flight_ != 0 && bytes_in_flight_ + bytes > most_bytes_in_flight_) {
    wait(pending_.front().ticket, seconds_for_gradients);
  }
  // The entry comes first, since nothing may fail between the submission and keeping its tensors.
  pending_.push_back({.ticket = 0, .gradient_bytes = 0, .owners = std::move(owners)});
  pending_.back().ticket = submit({&tensor, 1}, 1.0);
  pending_.back().gradient_bytes = bytes;
  bytes_in_flight_ += bytes;
  peak_bytes_in_flight = std::max(peak_bytes_in_flight, bytes_in_flight_);
  place.accumulate = true;
  place.holds_weight = tensor.action == Action::UpdateEarly;
  return true;
}

void Background::update(std::span<const TensorUpdate> tensors, double grad_multiplier,
                        std::vector<Owners> owners) {
  await_update();
  TensorReader reader;
  std::vector<Range> ranges;
  for (std::size_t i = 0; i < owners.size(); ++i) {
    for (const py::object& owner : owners[i]) {
      const auto view = reader.read(owner);
      if (!view) continue;
      const auto start = reinterpret_cast<std::uintptr_t>(view->data());
      ranges.push_back(
          {.start = start, .end = start + view->extent_bytes(), .ticket = i + 1, .reach = 0});
    }
  }
  std::ranges::sort(ranges, {}, &Range::start);

  const auto first = std::ssize(pending_);
  for (Owners& arrays : owners) {
    pending_.push_back({.ticket = 0, .gradient_bytes = 0, .owners = std::move(arrays)});
  }
  last_update_ = submit(tensors, grad_multiplier);
  const Ticket before = last_update_ - tensors.size();
  std::for_each(pending_.begin() + first, pending_.end(),
                [ticket = before](Pending& entry) mutable { entry.ticket = ++ticket; });
  std::uintptr_t reach = 0;
  for (Range& range : ranges) {
    range.ticket += before;
    range.reach = reach = std::max(reach, range.end);
  }
  ranges_ = std::move(ranges);
}

py::object Background::await_tensors(py::handle args, py::handle kwargs) {
  py::object opaque = py::none();
  Ticket needed = 0;
  if (is_updating()) {
    TensorReader reader;
    scan(reader, args, needed, opaque);
    scan(reader, kwargs, needed, opaque);
  }
  wait(needed, seconds_for_weights);
  return opaque;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the containers that a caller hands to torch
void Background::scan(TensorReader& reader, py::handle object, Ticket& needed,
                      py::object& opaque) const {
  if (PyTuple_Check(object.ptr()) || PyList_Check(object.ptr())) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object.ptr()); ++i) {
      scan(reader, PySequence_Fast_GET_ITEM(object.ptr(), i), needed, opaque);
    }
  } else if (PyDict_Check(object.ptr())) {
    for (const auto item : py::reinterpret_borrow<py::dict>(object)) {
      scan(reader, item.second, needed, opaque);
    }
  } else if (PyObject_TypeCheck(object.ptr(),
                                reinterpret_cast<PyTypeObject*>(tensor_type_.ptr()))) {
    const auto view = reader.read(object);
    if (!view) {
      if (opaque.is_none()) opaque = py::list();
      py::list(opaque).append(object);
      return;
    }
    const auto start = reinterpret_cast<std::uintptr_t>(view->data());
    auto range = std::ranges::lower_bound(ranges_, start + view->extent_bytes(), {}, &Range::start);
    while (range != ranges_.begin() && std::prev(range)->reach > start) {
      --range;
      if (range->end > start) needed = std::max(needed, range->ticket);
    }
  }
}

void Background::await_update() { wait(last_update_, seconds_for_weights); }

void Background::await_all() {
  await_update();
  while (!pending_.empty()) wait(pending_.back().ticket, seconds_for_gradients);
}

Ticket Background::submit(std::span<const TensorUpdate> tensors, double grad_multiplier) {
  try {
    return engine_.submit(tensors, grad_multiplier);
  } catch (const std::exception& error) {
    while (!pending_.empty() && pending_.back().ticket == 0) pending_.pop_back();
    if (dynamic_cast<const PartialStep*>(&error) != nullptr) on_failure_(error.what());
    throw;
  }
}

void Background::wait(Ticket ticket, double& seconds) {
  if (engine_.finished() < ticket) {
    Stopwatch watch;
    try {
      const py::gil_scoped_release release;
      engine_.wait(ticket);
    } catch (const PartialStep& error) {
      on_failure_(error.what());
      throw;
    }
    seconds += watch.lap();
  }
  release_finished();
}

void Background::release_finished() {
  while (!pending_.empty() && pending_.front().ticket <= engine_.finished()) {
    // Freeing a tensor may run Python code, so the entry leaves the queue first.
    const Pending entry = std::move(pending_.front());
    pending_.pop_front();
    bytes_in_flight_ -= entry.gradient_bytes;
  }
}

}  // namespace hostadam::python
