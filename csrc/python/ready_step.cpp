#include "python/ready_step.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <stdexcept>

namespace py = pybind11;

namespace hostadam::python {
namespace {

struct GroupSettings {
  Options options;
  bool amsgrad = false;
  Precision precision;
};

struct GroupKeys {
  PyObject* params = interned("params");
  PyObject* lr = interned("lr");
  PyObject* betas = interned("betas");
  PyObject* eps = interned("eps");
  PyObject* weight_decay = interned("weight_decay");
  PyObject* decoupled_weight_decay = interned("decoupled_weight_decay");
  PyObject* maximize = interned("maximize");
  PyObject* amsgrad = interned("amsgrad");
  PyObject* bias_correction = interned("bias_correction");
  PyObject* seed = interned("seed");
  PyObject* state_dtype = interned("state_dtype");
  PyObject* weight_bits = interned("weight_bits");
};

const GroupKeys& keys() {
  static const GroupKeys keys;
  return keys;
}

// Each of these reads a value that may be null, and returns false unless it has its usual type.

bool read(PyObject* value, std::uint64_t& integer) {
  if (value == nullptr || !PyLong_CheckExact(value)) return false;
  integer = PyLong_AsUnsignedLongLong(value);
  if (PyErr_Occurred() == nullptr) return true;
  PyErr_Clear();
  return false;
}

bool read(PyObject* value, double& number) {
  if (std::uint64_t integer = 0; read(value, integer)) {
    number = static_cast<double>(integer);
    return true;
  }
  if (value == nullptr || !PyFloat_CheckExact(value)) return false;
  number = PyFloat_AS_DOUBLE(value);
  return true;
}

bool read(PyObject* value, bool& flag) {
  flag = value == Py_True;
  return flag || value == Py_False;
}

using python::read;

std::optional<GroupSettings> settings_of(PyObject* group) {
  const auto needed = [&](PyObject* key, auto& to) { return read(PyDict_GetItem(group, key), to); };
  const auto optional = [&](PyObject* key, auto& to) {
    PyObject* value = PyDict_GetItem(group, key);
    return value == nullptr || read(value, to);
  };
  const GroupKeys& key = keys();
  PyObject* betas = PyDict_GetItem(group, key.betas);
  GroupSettings settings;
  Options& options = settings.options;
  const bool is_usual =
      betas != nullptr && PyTuple_CheckExact(betas) && PyTuple_GET_SIZE(betas) == 2 &&
      read(PyTuple_GET_ITEM(betas, 0), options.beta1) &&
      read(PyTuple_GET_ITEM(betas, 1), options.beta2) && needed(key.lr, options.lr) &&
      needed(key.eps, options.eps) && needed(key.weight_decay, options.weight_decay) &&
      needed(key.decoupled_weight_decay, options.decoupled_weight_decay) &&
      needed(key.maximize, options.maximize) && needed(key.amsgrad, settings.amsgrad) &&
      optional(key.bias_correction, options.bias_correction) && optional(key.seed, options.seed) &&
      optional(key.state_dtype, settings.precision.state_dtype) &&
      optional(key.weight_bits, settings.precision.weight_bits);
  if (!is_usual) return std::nullopt;
  options.validate();
  return settings;
}

bool has_only(PyObject* params, const py::tuple& types) {
  const auto list = py::reinterpret_borrow<py::list>(params);
  return std::all_of(list.begin(), list.end(), [&](py::handle param) {
    return std::any_of(types.begin(), types.end(),
                       [&](py::handle type) { return type.is(py::type::handle_of(param)); });
  });
}

/// Finds the states of `params` among the entries of `state` from `position` on. Hashing a tensor
/// would call Python code, and finding them in order also proves that none is listed twice.
std::optional<py::list> states_in_order(const py::list& params, PyObject* state,
                                        Py_ssize_t& position) {
  py::list states;
  for (const py::handle param : params) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    while (key != param.ptr()) {
      if (PyDict_Next(state, &position, &key, &value) == 0) return std::nullopt;
    }
    states.append(py::handle(value));
  }
  return states;
}

}  // namespace

std::optional<std::tuple<Options, bool>> read_group(const py::dict& group) {
  const auto settings = settings_of(group.ptr());
  if (!settings) return std::nullopt;
  return std::tuple(settings->options, settings->amsgrad);
}

std::unique_ptr<Batch> ready_batch(py::handle groups, py::handle state,
                                   const py::tuple& plain_types) {
  if (!PyList_CheckExact(groups.ptr()) || !PyDict_Check(state.ptr())) return nullptr;
  auto batch = std::make_unique<Batch>(true);
  Py_ssize_t position = 0;
  for (const py::handle group : py::tuple(py::reinterpret_borrow<py::list>(groups))) {
    if (!PyDict_CheckExact(group.ptr())) return nullptr;
    std::optional<GroupSettings> settings;
    try {
      settings = settings_of(group.ptr());
    } catch (const std::invalid_argument&) {
      return nullptr;  // Python names the group.
    }
    PyObject* all = PyDict_GetItem(group.ptr(), keys().params);
    if (!settings || all == nullptr || !PyList_CheckExact(all) || !has_only(all, plain_types)) {
      return nullptr;
    }
    const auto [params, grads] = with_gradients(py::reinterpret_borrow<py::iterable>(all));
    const auto states = states_in_order(params, state.ptr(), position);
    const auto& [options, amsgrad, precision] = *settings;
    if (!states || !batch->add(params, grads, *states, options, amsgrad, precision, true).empty()) {
      return nullptr;
    }
  }
  return batch;
}

}  // namespace hostadam::python
