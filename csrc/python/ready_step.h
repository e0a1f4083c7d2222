#pragma once

#include <pybind11/pybind11.h>

#include <memory>

#include "python/batch.h"

namespace hostadam::python {

/// The batch of a whole step, read straight from an optimizer's `param_groups` and `state`.
///
/// Null unless nothing is left for Python to convert, create or report: the hyperparameters are
/// valid built-in values, each parameter's type is one of `plain_types`, and the engine can take
/// each tensor as it is.
std::unique_ptr<Batch> ready_batch(pybind11::handle groups, pybind11::handle state,
                                   const pybind11::tuple& plain_types);

}  // namespace hostadam::python
