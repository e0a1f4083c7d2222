#include "python/tensor_view.h"

#include <algorithm>
#include <cstdint>

#include "engine/strided.h"

namespace py = pybind11;

namespace hostadam::python {
namespace {

/// A wrapper subclass or a view of a freed storage has a shape, and its offset for an address.
bool lacks_storage(py::handle tensor, const void* data, std::size_t element_size) {
  constexpr std::uintptr_t kPastAnyOffset = std::uintptr_t{1} << 42;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  return address < kPastAnyOffset &&
         address == tensor.attr("storage_offset")().cast<std::size_t>() * element_size;
}

}  // namespace

std::size_t TensorView::count() const {
  std::size_t count = 1;
  for (int d = 0; d < tensor_.ndim; ++d) count *= static_cast<std::size_t>(tensor_.shape[d]);
  return count;
}

std::size_t TensorView::extent_bytes() const {
  if (count() == 0) return 0;
  std::int64_t last = 0;
  for (int d = 0; d < tensor_.ndim; ++d) last += (tensor_.shape[d] - 1) * tensor_.strides[d];
  return static_cast<std::size_t>(last + 1) * ((tensor_.dtype.bits * tensor_.dtype.lanes + 7) / 8);
}

bool TensorView::has_type(DLDataTypeCode code, int bits) const {
  return tensor_.dtype.code == code && tensor_.dtype.bits == bits && tensor_.dtype.lanes == 1;
}

std::optional<DType> TensorView::float_dtype() const {
  if (has_type(kDLFloat, 32)) return DType::Float32;
  if (has_type(kDLBfloat, 16)) return DType::BFloat16;
  if (has_type(kDLFloat, 16)) return DType::Float16;
  return std::nullopt;
}

std::optional<int> TensorView::device() const {
  const DLDeviceType type = tensor_.device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost) return Location::kHost;
  if (type == kDLCUDA) return tensor_.device.device_id;
  return std::nullopt;
}

bool TensorView::is_dense() const {
  // Each dimension must step over exactly those with smaller strides.
  const auto total = static_cast<std::int64_t>(count());
  for (std::int64_t covered = 1; covered < total;) {
    int d = tensor_.ndim - 1;
    while (d >= 0 && (tensor_.shape[d] == 1 || tensor_.strides[d] != covered)) --d;
    if (d < 0) return false;
    covered *= tensor_.shape[d];
  }
  return true;
}

bool TensorView::has_layout_of(const TensorView& other) const {
  if (tensor_.ndim != other.tensor_.ndim) return false;
  bool same_strides = true;
  for (int d = 0; d < tensor_.ndim; ++d) {
    if (tensor_.shape[d] != other.tensor_.shape[d]) return false;
    same_strides &= tensor_.shape[d] == 1 || tensor_.strides[d] == other.tensor_.strides[d];
  }
  return same_strides || count() == 0;
}

std::vector<Dimension> TensorView::layout_in_order_of(const TensorView& dense) const {
  const DLTensor& model = dense.tensor_;
  const std::span shape(tensor_.shape, tensor_.ndim);
  if (!std::ranges::equal(shape, std::span(model.shape, model.ndim))) return {};
  std::vector<int> order;
  for (int d = 0; d < tensor_.ndim; ++d) {
    if (tensor_.strides[d] < 0) return {};
    if (shape[d] != 1) order.push_back(d);
  }
  std::ranges::sort(order, {}, [&](int d) { return model.strides[d]; });

  std::vector<Dimension> layout;
  for (const int d : order) {
    const Dimension next{.size = static_cast<std::size_t>(shape[d]),
                         .stride = static_cast<std::size_t>(tensor_.strides[d])};
    // Dimensions that continue each other make one longer row.
    if (!layout.empty() && next.stride == layout.back().size * layout.back().stride) {
      layout.back().size *= next.size;
    } else {
      layout.push_back(next);
    }
  }
  if (!is_layout_of(layout, count())) layout.clear();
  return layout;
}

PyObject* interned(const char* text) {
  PyObject* string = PyUnicode_InternFromString(text);
  if (string == nullptr) throw py::error_already_set();
  return string;
}

void prefetch_tensor(py::handle object) {
  // torch keeps its pointer right after the object's header.
  struct Wrapper {
    PyObject header;
    const std::byte* native;
  };
  if (!object || Py_TYPE(object.ptr())->tp_basicsize < Py_ssize_t{sizeof(Wrapper)}) return;
  const std::byte* native = reinterpret_cast<const Wrapper*>(object.ptr())->native;
  // Its storage and its autograd record are usually the allocations on either side.
  for (int offset = -128; offset <= 320; offset += 64) __builtin_prefetch(native + offset);
}

const DLPackExchangeAPI* TensorReader::api_of(PyTypeObject* type) {
  for (const auto& [known, api] : apis_) {
    if (known == type) return api;
  }

  static PyObject* const name = interned("__dlpack_c_exchange_api__");
  const py::object capsule = py::getattr(reinterpret_cast<PyObject*>(type), name, py::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) {
    return apis_.emplace_back(type, nullptr).second;
  }
  const auto* header = py::capsule(capsule).get_pointer<const DLPackExchangeAPIHeader>();
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) {
    header = header->prev_api;
  }
  return apis_.emplace_back(type, reinterpret_cast<const DLPackExchangeAPI*>(header)).second;
}

std::optional<TensorView> TensorReader::read(py::handle object) {
  if (!object) return std::nullopt;
  last_api_ = api_of(Py_TYPE(object.ptr()));
  if (last_api_ == nullptr || last_api_->dltensor_from_py_object_no_sync == nullptr) {
    return std::nullopt;
  }
  DLTensor tensor;
  if (last_api_->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    PyErr_Clear();  // The Python layer finds the cause and names the parameter.
    return std::nullopt;
  }
  const TensorView view(tensor);
  if (lacks_storage(object, view.data(), tensor.dtype.bits / 8) && view.count() != 0) {
    return std::nullopt;
  }
  return view;
}

Location TensorReader::location_on(int device) {
  if (device == Location::kHost) return {};
  const auto [entry, is_new] = streams_.try_emplace(device, nullptr);
  if (is_new && last_api_->current_work_stream(kDLCUDA, device, &entry->second) != 0) {
    throw py::error_already_set();
  }
  return {.device = device, .stream = entry->second};
}

}  // namespace hostadam::python
