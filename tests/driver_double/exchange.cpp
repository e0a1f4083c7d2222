// Lets a Python tensor subclass report itself as a CUDA tensor, so that the production binding
// needs no switch for tests.

#include <dlpack/dlpack.h>

#include "machine.h"

namespace {

const DLPackExchangeAPI* inner_api = nullptr;
thread_local std::array<CUstream, driver_double::kDevices> current_streams{};

int view_on_device(void* object, DLTensor* tensor) {
  const int status = inner_api->dltensor_from_py_object_no_sync(object, tensor);
  if (status != 0) return status;
  CUdeviceptr address = 0;
  const int device = double_locate(tensor->data, &address);
  if (device >= 0) {
    tensor->data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    tensor->device = {.device_type = kDLCUDA, .device_id = device};
  }
  return 0;
}

int current_stream(DLDeviceType /*type*/, std::int32_t device, void** stream) {
  *stream = current_streams.at(device);
  return 0;
}

}  // namespace

const void* double_exchange_api(const void* inner) {
  static DLPackExchangeAPI api;
  inner_api = static_cast<const DLPackExchangeAPI*>(inner);
  api = *inner_api;
  api.dltensor_from_py_object_no_sync = view_on_device;
  api.current_work_stream = current_stream;
  return &api;
}

void double_set_current_stream(int device, CUstream stream) { current_streams.at(device) = stream; }
