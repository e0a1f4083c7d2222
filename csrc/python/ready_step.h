#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <tuple>

#include "python/batch.h"

namespace hostadam::python {

/// The one reader of a parameter group's hyperparameters: its Options, and whether it has amsgrad.
///
/// Empty unless each has its built-in type. Throws std::invalid_argument for one out of range.
std::optional<std::tuple<Options, bool>> read_group(const pybind11::dict& group);

/// The batch of a whole step, read straight from an optimizer's `param_groups` and `state`.
///
/// Null unless nothing is left for Python to convert, create or report: the hyperparameters are
/// valid built-in values, each parameter's type is one of `plain_types`, and the engine can take
/// each tensor as it is.
std::unique_ptr<Batch> ready_batch(pybind11::handle groups, pybind11::handle state,
                                   const pybind11::tuple& plain_types);

}  // namespace hostadam::python
