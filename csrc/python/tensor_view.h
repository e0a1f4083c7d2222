#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include <cstddef>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "hostadam/engine.h"

namespace hostadam::python {

/// A tensor as DLPack describes it. Its shape and strides are valid until Python code next runs.
class TensorView {
 public:
  explicit TensorView(const DLTensor& tensor) : tensor_(tensor) {}

  [[nodiscard]] void* data() const {
    return static_cast<std::byte*>(tensor_.data) + tensor_.byte_offset;
  }
  [[nodiscard]] std::size_t count() const;
  /// From the first element to the end of the last, gaps included.
  [[nodiscard]] std::size_t extent_bytes() const;
  [[nodiscard]] bool has_type(DLDataTypeCode code, int bits) const;
  /// Empty unless the kernel reads this dtype.
  [[nodiscard]] std::optional<DType> float_dtype() const;
  /// A CUDA ordinal or Location::kHost; empty for any other kind of device.
  [[nodiscard]] std::optional<int> device() const;
  /// Whether the elements fill one range of memory, in whatever order of dimensions.
  [[nodiscard]] bool is_dense() const;
  /// Whether equal indices lie at equal element offsets.
  [[nodiscard]] bool has_layout_of(const TensorView& other) const;
  /// This tensor's dimensions in the order of `dense`, which has no gaps. Empty unless the shapes
  /// are equal and the engine can walk this tensor in that order.
  [[nodiscard]] std::vector<Dimension> layout_in_order_of(const TensorView& dense) const;

 private:
  DLTensor tensor_;
};

/// A string that is never freed, for a key or an attribute that every step looks up.
PyObject* interned(const char* text);

/// Asks the cache for the native object behind a Python tensor. A wrong guess is harmless.
void prefetch_tensor(pybind11::handle object);

/// Reads tensors through the DLPack C exchange API of their type. It lives for one call.
class TensorReader {
 public:
  /// Empty for anything but a tensor with memory of its own.
  std::optional<TensorView> read(pybind11::handle object);
  /// `device` and its current stream, according to the type of the tensor that was read last.
  Location location_on(int device);

 private:
  const DLPackExchangeAPI* api_of(PyTypeObject* type);

  std::vector<std::pair<PyTypeObject*, const DLPackExchangeAPI*>> apis_;
  std::map<int, void*> streams_;
  const DLPackExchangeAPI* last_api_ = nullptr;
};

}  // namespace hostadam::python
