#pragma once

#include <pybind11/pybind11.h>

#include <array>

#include "hostadam/state.h"
#include "python/tensor_view.h"

namespace hostadam::python {

/// The tensors of one parameter's state dictionary, in the order of kStateFields.
class StateArrays {
 public:
  /// An entry is null where `state` lacks its key, or is no dictionary.
  explicit StateArrays(pybind11::handle state);

  /// Points `spans`, which has its count and its weight's dtype, at the arrays of a format.
  /// Returns false unless each is a host tensor of the right type that is laid out like `model`,
  /// and the state holds nothing of another format.
  bool bind(TensorReader& reader, Spans& spans, bool amsgrad, Precision precision,
            const TensorView& model) const;

  [[nodiscard]] auto begin() const { return tensors_.begin(); }
  [[nodiscard]] auto end() const { return tensors_.end(); }

 private:
  std::array<pybind11::object, kStateFields.size()> tensors_;
};

/// Converts the moments in one state dictionary into the existing arrays of another. All are on the
/// host and laid out like `model`, which is contiguous in some order of its dimensions.
void convert_moments(pybind11::handle model, const pybind11::dict& from, StateDType from_dtype,
                     const pybind11::dict& to, StateDType to_dtype);

/// These read an option as a checked parameter group holds it, and return false for anything else.
bool read(PyObject* value, StateDType& dtype);
bool read(PyObject* value, WeightBits& bits);

/// Adds the schema to the module.
void bind_schema(pybind11::module_& module);

}  // namespace hostadam::python

/// Takes Python's `Precision`, which is a named tuple.
template <>
struct pybind11::detail::type_caster<hostadam::Precision> {
  PYBIND11_TYPE_CASTER(hostadam::Precision, const_name("tuple[str, int]"));

  bool load(handle source, bool /*convert*/) {
    PyObject* pair = source.ptr();
    return PyTuple_Check(pair) && PyTuple_GET_SIZE(pair) == 2 &&
           hostadam::python::read(PyTuple_GET_ITEM(pair, 0), value.state_dtype) &&
           hostadam::python::read(PyTuple_GET_ITEM(pair, 1), value.weight_bits);
  }
};
