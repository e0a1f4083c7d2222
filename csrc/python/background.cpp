#include "python/background.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <functional>
#include <set>
#include <utility>

#include "engine/stopwatch.h"
#include "hostadam/errors.h"

namespace py = pybind11;

namespace hostadam::python {
namespace {

/// The GIL guards this set. It is never destroyed, since a Background may outlive static objects.
std::set<Background*>& backgrounds() {
  static auto* const all = new std::set<Background*>;
  return *all;
}

/// Visits each Background that `is_wanted`. A wait lets other threads drop one, so they are held.
template <class IsWanted, class Visit>
void for_each_background(const IsWanted& is_wanted, const Visit& visit) {
  std::vector<std::pair<Background*, py::object>> held;
  for (Background* background : backgrounds()) {
    if (std::invoke(is_wanted, *background)) held.emplace_back(background, py::cast(background));
  }
  for (const auto& [background, owner] : held) std::invoke(visit, *background);
}

}  // namespace

Background::Background(Engine& engine, py::type tensor_type, py::function on_failure)
    : engine_(engine), tensor_type_(std::move(tensor_type)), on_failure_(std::move(on_failure)) {
  backgrounds().insert(this);
}

Background::~Background() {
  backgrounds().erase(this);
  try {
    if (!pending_.empty()) engine_.wait(pending_.back().ticket);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody is left to tell
  }
}

void Background::schedule_release() {
  static std::atomic<bool> is_scheduled = false;
  const auto release = [](void*) {
    is_scheduled = false;
    // Freeing a tensor may destroy a Background, so they are freed only after the loop.
    std::vector<Pending> finished;
    try {
      for (Background* background : backgrounds()) background->take_finished(finished);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the next wait releases them
    }
    return 0;
  };
  // Python allows this call on any thread, without the GIL.
  if (!is_scheduled.exchange(true) && Py_AddPendingCall(release, nullptr) != 0)
    is_scheduled = false;
}

void Background::make_room_for(std::size_t gradient_bytes) {
  release_finished();
  for (;;) {
    ByteBudget shared = budget_;
    Background* holder = this;
    for (Background* other : backgrounds()) {
      if (other == this || other->budget_.is_empty()) continue;
      shared.include(other->budget_);
      holder = other;
    }
    if (shared.admits(gradient_bytes)) return;
    const py::object held = py::cast(holder);
    holder->wait(holder->pending_.front().ticket, seconds_for_gradients);
  }
}

bool Background::offload(const py::object& grad, const py::object& buffer, bool takes_sum,
                         std::optional<std::uint64_t> noise_key) {
  auto& place = buffer.cast<GradientBuffer&>();
  TensorReader reader;
  const auto to = reader.read(place.tensor());
  const auto from = reader.read(grad);
  if (!to || !from || !from->has_layout_of(*to)) return false;
  const auto device = from->device();
  const auto to_dtype = to->float_dtype();
  const auto from_dtype = from->float_dtype();
  if (!device || !to_dtype || !from_dtype) return false;

  const TensorUpdate tensor{
      .spans = {.count = from->count(), .grad = from->data(), .grad_dtype = *from_dtype},
      .options = {},
      .location = reader.location_on(*device),
      .action = Action::Offload,
      .offloaded = {.data = to->data(),
                    .dtype = *to_dtype,
                    .accumulate = !place.is_zero(),
                    .sum_of_squares = takes_sum ? place.sum_target() : nullptr,
                    .noise_key = noise_key}};
  const std::size_t bytes = from->extent_bytes();

  make_room_for(bytes);
  // The entry comes first, since nothing may fail between the submission and keeping its tensors.
  pending_.push_back({.ticket = 0, .gradient_bytes = 0, .owners = {grad, buffer}});
  pending_.back().ticket = submit({&tensor, 1}, 1.0);
  pending_.back().gradient_bytes = bytes;
  budget_.add(bytes);
  place.mark_offloaded(pending_.back().ticket, takes_sum);
  return true;
}

void Background::update(std::span<const TensorUpdate> tensors, double grad_multiplier,
                        std::vector<Owners> owners) {
  await_update();
  TensorReader reader;
  std::vector<AddressIndex::Range> ranges;
  for (std::size_t i = 0; i < owners.size(); ++i) {
    for (std::size_t k = 0, count = owners[i].size(); k < count; ++k) {
      const py::object owner = owners[i][k];
      const auto view = reader.read(owner);
      if (!view) continue;
      const auto start = reinterpret_cast<std::uintptr_t>(view->data());
      ranges.push_back({.start = start, .end = start + view->extent_bytes(), .job = i + 1});
      // An assignment to `.data` gives a tensor other memory, and would free this.
      static PyObject* const storage = interned("untyped_storage");
      owners[i].push_back(owner.attr(storage)());
    }
  }
  index_ = AddressIndex(std::move(ranges));

  const auto first = std::ssize(pending_);
  for (Owners& arrays : owners) {
    pending_.push_back({.ticket = 0, .gradient_bytes = 0, .owners = std::move(arrays)});
  }
  last_update_ = submit(tensors, grad_multiplier);
  before_update_ = last_update_ - tensors.size();
  std::for_each(pending_.begin() + first, pending_.end(),
                [ticket = before_update_](Pending& entry) mutable { entry.ticket = ++ticket; });
}

py::object Background::await_tensors(py::handle args, py::handle kwargs) {
  py::object opaque = py::none();
  for_each_background(&Background::is_updating, [&](Background& background) {
    TensorReader reader;
    std::size_t needed = 0;
    opaque = py::none();
    background.scan(reader, args, needed, opaque);
    background.scan(reader, kwargs, needed, opaque);
    if (needed != 0) {
      background.wait(background.before_update_ + needed, background.seconds_for_weights);
    }
  });
  return opaque;
}

void Background::await_every_update() {
  for_each_background(&Background::is_updating, &Background::await_update);
}

void Background::await_everything() {
  const auto has_work = [](const Background& background) { return !background.pending_.empty(); };
  for_each_background(has_work, &Background::await_all);
}

bool Background::is_any_updating() {
  return std::ranges::any_of(backgrounds(), &Background::is_updating);
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the containers that a caller hands to torch
void Background::scan(TensorReader& reader, py::handle object, std::size_t& needed,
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
    needed = std::max(needed, index_.last_job(start, start + view->extent_bytes()));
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

void Background::take_finished(std::vector<Pending>& finished) {
  while (!pending_.empty() && pending_.front().ticket <= engine_.finished()) {
    finished.push_back(std::move(pending_.front()));
    pending_.pop_front();
    budget_.remove(finished.back().gradient_bytes);
  }
}

void Background::release_finished() {
  // Freeing a tensor may run Python code, so the entries leave the queue first.
  std::vector<Pending> finished;
  take_finished(finished);
}

}  // namespace hostadam::python
