#include "python/state_arrays.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <string>

namespace py = pybind11;

namespace hostadam::python {
namespace {

constexpr std::size_t kMasterIndex = *field_index(kMasterKey);

const std::array<PyObject*, kStateFields.size()>& interned_keys() {
  static const auto keys = [] {
    std::array<PyObject*, kStateFields.size()> found{};
    std::ranges::transform(kStateFields, found.begin(), [](const StateField& field) {
      return interned(std::string(field.key).c_str());
    });
    return found;
  }();
  return keys;
}

bool has_element(const TensorView& view, Element element) {
  switch (element) {
    case Element::Float32:
      return view.has_type(kDLFloat, 32);
    case Element::BFloat16:
      return view.has_type(kDLBfloat, 16);
    case Element::Int16:
      return view.has_type(kDLInt, 16);
    case Element::Int8:
      return view.has_type(kDLInt, 8);
    case Element::None:
      break;
  }
  return false;
}

}  // namespace

bool read(PyObject* value, StateDType& dtype) {
  if (value == nullptr || !PyUnicode_CheckExact(value)) return false;
  const auto is = [&](const char* name, StateDType meaning) {
    dtype = meaning;
    return PyUnicode_CompareWithASCIIString(value, name) == 0;
  };
  return is("bfloat16", StateDType::BFloat16) || is("int8", StateDType::Int8) ||
         is("float32", StateDType::Float32);
}

bool read(PyObject* value, WeightBits& bits) {
  if (value == nullptr || !PyLong_CheckExact(value)) return false;
  int overflow = 0;
  const long count = PyLong_AsLongAndOverflow(value, &overflow);
  const auto is = [&](WeightBits meaning) {
    bits = meaning;
    return count == static_cast<long>(meaning);
  };
  return is(WeightBits::Bits16) || is(WeightBits::Bits24) || is(WeightBits::Bits32);
}

StateArrays::StateArrays(py::handle state) {
  if (!PyDict_Check(state.ptr())) return;
  const auto& keys = interned_keys();
  // Usually every key is one of these very strings, and one pass is faster than a search for each.
  bool has_other_keys = false;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(state.ptr(), &position, &key, &value) != 0;) {
    if (const auto* found = std::ranges::find(keys, key); found != keys.end()) {
      tensors_[static_cast<std::size_t>(found - keys.begin())] =
          py::reinterpret_borrow<py::object>(value);
    } else {
      has_other_keys |= !PyUnicode_Check(key) || PyUnicode_CHECK_INTERNED(key) == 0;
    }
  }
  for (std::size_t i = 0; has_other_keys && i < keys.size(); ++i) {
    tensors_[i] = py::reinterpret_borrow<py::object>(PyDict_GetItem(state.ptr(), keys[i]));
  }
}

bool StateArrays::bind(TensorReader& reader, Spans& spans, bool amsgrad, Precision precision,
                       const TensorView& model) const {
  // Python refuses this, and names the parameter.
  if (spans.weight_dtype == DType::Float16 && precision.weight_bits != WeightBits::Bits32) {
    return false;
  }
  spans.state_dtype = precision.state_dtype;
  spans.weight_bits = precision.weight_bits;
  const StateFormat format{.weight_dtype = spans.weight_dtype,
                           .state_dtype = spans.state_dtype,
                           .amsgrad = amsgrad,
                           .prefers_master = static_cast<bool>(tensors_[kMasterIndex]),
                           .weight_bits = spans.weight_bits};
#pragma GCC unroll 16
  for (std::size_t i = 0; i < kStateFields.size(); ++i) {
    const StateField& field = kStateFields[i];
    const Element element = field.element_in(format);
    if (element == Element::None) {
      // Someone has assigned this array or changed the format, and Python has to convert it.
      if (field.use != Use::Amsgrad && tensors_[i]) return false;
      continue;
    }
    const auto view = reader.read(tensors_[i]);
    if (!view || !has_element(*view, element) || view->device() != Location::kHost) return false;
    const bool has_extent =
        field.values_per_block == 0
            ? view->has_layout_of(model)
            : view->is_dense() && view->count() == field.values_per_block * blocks_in(spans.count);
    if (!has_extent) return false;
    field.bind(spans, view->data());
  }
  return true;
}

void convert_moments(py::handle model, const py::dict& from, StateDType from_dtype,
                     const py::dict& to, StateDType to_dtype) {
  TensorReader reader;
  const auto view = reader.read(model);
  Spans source{.count = view ? view->count() : 0};
  Spans target{.count = source.count};
  const StateArrays source_arrays(from);
  const StateArrays target_arrays(to);
  if (!view || !view->is_dense() ||
      !source_arrays.bind(reader, source, false, {from_dtype}, *view) ||
      !target_arrays.bind(reader, target, false, {to_dtype}, *view)) {
    throw py::value_error("the moments to convert differ in layout or have the wrong dtypes");
  }
  const Kernel kernel;
  const py::gil_scoped_release release;
  kernel.convert_moments(source, target);
}

void bind_schema(py::module_& module) {
  // The values have the names of torch's dtypes, and the uses those of `opt.stats()`.
  py::enum_<DType>(module, "DType")
      .value("float32", DType::Float32)
      .value("bfloat16", DType::BFloat16)
      .value("float16", DType::Float16);
  py::enum_<StateDType>(module, "StateDType")
      .value("float32", StateDType::Float32)
      .value("bfloat16", StateDType::BFloat16)
      .value("int8", StateDType::Int8);
  py::enum_<Element>(module, "Element")
      .value("none", Element::None)
      .value("float32", Element::Float32)
      .value("bfloat16", Element::BFloat16)
      .value("int16", Element::Int16)
      .value("int8", Element::Int8);
  py::enum_<Use>(module, "Use")
      .value("moments", Use::Moments)
      .value("amsgrad", Use::Amsgrad)
      .value("weight_precision", Use::WeightPrecision);

  py::class_<StateField>(module, "StateField")
      .def_readonly("key", &StateField::key)
      .def_readonly("use", &StateField::use)
      .def_readonly("values_per_block", &StateField::values_per_block)
      .def("element_in", [](const StateField& field, DType weight_dtype, Precision precision,
                            bool amsgrad, bool prefers_master) {
        return field.element_in(
            {weight_dtype, precision.state_dtype, amsgrad, prefers_master, precision.weight_bits});
      });
  module.attr("STATE_FIELDS") = py::cast(kStateFields, py::return_value_policy::copy);
  module.attr("MASTER_KEY") = kMasterKey;
  module.attr("SCALE_ELEMENTS") = kScaleElements;
  module.attr("FEWEST_INT8_ELEMENTS") = kFewestInt8Elements;
  module.def("convert_moments", &convert_moments);
}

}  // namespace hostadam::python
