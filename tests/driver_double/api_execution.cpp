// Contexts, streams and events, as NVIDIA's driver API reference describes them.

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "machine.h"

using namespace driver_double;

CUresult cuGetErrorName(CUresult error, const char** pStr) {
  static const std::map<CUresult, const char*> names = {
      {CUDA_ERROR_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE"},
      {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"},
      {CUDA_ERROR_INVALID_DEVICE, "CUDA_ERROR_INVALID_DEVICE"},
      {CUDA_ERROR_INVALID_CONTEXT, "CUDA_ERROR_INVALID_CONTEXT"},
      {CUDA_ERROR_INVALID_HANDLE, "CUDA_ERROR_INVALID_HANDLE"},
      {CUDA_ERROR_ILLEGAL_ADDRESS, "CUDA_ERROR_ILLEGAL_ADDRESS"}};
  *pStr = names.contains(error) ? names.at(error) : nullptr;
  return *pStr != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned Flags) {
  return enter(__func__, Needs::Nothing, [&](Machine& m, Call&) {
    if (Flags != 0) return CUDA_ERROR_INVALID_VALUE;
    if (m.initialised_by == 0) m.initialised_by = getpid();
    return m.initialised_by == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
  });
}

CUresult cuDeviceGetCount(int* count) {
  return enter(__func__, Needs::Init, [&](Machine&, Call&) {
    *count = kDevices;
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return enter(__func__, Needs::Init, [&](Machine&, Call&) {
    *device = ordinal;
    return ordinal >= 0 && ordinal < kDevices ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* pctx, CUdevice dev) {
  return enter(__func__, Needs::Init, [&](Machine& m, Call&) {
    *pctx = &m.contexts.at(dev);
    ++(*pctx)->references;
    return CUDA_SUCCESS;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev) {
  return enter(__func__, Needs::Handle, [&](Machine& m, Call&) {
    if (m.contexts.at(dev).references == 0) return CUDA_ERROR_INVALID_CONTEXT;
    --m.contexts.at(dev).references;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPushCurrent(CUcontext ctx) {
  return enter(__func__, Needs::Init, [&](Machine&, Call&) {
    if (ctx == nullptr) return CUDA_ERROR_INVALID_VALUE;
    context_stack().push_back(ctx);
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPopCurrent(CUcontext* pctx) {
  // No failure is injected: a pop after a push has no documented way to fail.
  if (context_stack().empty()) return CUDA_ERROR_INVALID_CONTEXT;
  *pctx = context_stack().back();
  context_stack().pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* pctx) {
  *pctx = context_stack().empty() ? nullptr : context_stack().back();
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* phStream, unsigned Flags) {
  return enter(__func__, Needs::Context, [&](Machine& m, Call&) {
    // The implicit waits between a blocking stream and the default one are not simulated.
    if (Flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    auto stream = std::make_unique<CUstream_st>();
    stream->context = context_stack().back();
    *phStream = stream.get();
    m.streams.emplace(*phStream, std::move(stream));
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamDestroy(CUstream hStream) {
  return enter(__func__, Needs::Handle, [&](Machine& m, Call&) {
    if (!m.streams.contains(hStream)) return CUDA_ERROR_INVALID_HANDLE;
    // It returns at once, and what is queued still runs.
    std::erase_if(m.destroyed, [](const auto& stream) { return stream->queue.is_idle(); });
    m.destroyed.push_back(std::move(m.streams.extract(hStream).mapped()));
    return CUDA_SUCCESS;
  });
}

namespace {

template <class Body>
CUresult on_stream(const char* symbol, CUstream handle, const Body& body) {
  return enter(symbol, Needs::Context, [&](Machine& m, Call& call) {
    CUstream stream = m.resolve(handle);
    return stream == nullptr ? CUDA_ERROR_INVALID_HANDLE : body(m, call, *stream);
  });
}

}  // namespace

CUresult cuStreamSynchronize(CUstream hStream) {
  return on_stream(__func__, hStream, [&](Machine&, Call& call, CUstream_st& stream) {
    return call.wait(stream.queue.mark());
  });
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void* userData) {
  return on_stream(__func__, hStream, [&](Machine&, Call&, CUstream_st& stream) {
    stream.queue.run({}, [fn, userData] { fn(userData); });
    return CUDA_SUCCESS;
  });
}

CUresult double_compute(CUstream stream, double duration_us) {
  return on_stream(__func__, stream, [&](Machine&, Call&, CUstream_st& busy) {
    busy.queue.run(microseconds(duration_us), nullptr);
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned /*Flags*/) {
  return on_stream(__func__, hStream, [&](Machine& m, Call& call, CUstream_st& stream) {
    if (!m.events.contains(hEvent)) return CUDA_ERROR_INVALID_HANDLE;
    // The wait takes the event as it is now. A later record does not change it.
    if (hEvent->captured) stream.queue.wait_for(*hEvent->captured);
    return call.spend(m.config.call_us);
  });
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode /*mode*/) {
  return on_stream(__func__, hStream, [&](Machine&, Call&, CUstream_st& stream) {
    stream.capturing = true;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph* phGraph) {
  return on_stream(__func__, hStream, [&](Machine&, Call&, CUstream_st& stream) {
    *phGraph = nullptr;
    return std::exchange(stream.capturing, false) ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_STATE;
  });
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus* captureStatus) {
  return on_stream(__func__, hStream, [&](Machine&, Call&, CUstream_st& stream) {
    *captureStatus =
        stream.capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventCreate(CUevent* phEvent, unsigned /*Flags*/) {
  return enter(__func__, Needs::Context, [&](Machine& m, Call&) {
    auto event = std::make_unique<CUevent_st>();
    event->context = context_stack().back();
    *phEvent = event.get();
    m.events.emplace(*phEvent, std::move(event));
    return CUDA_SUCCESS;
  });
}

CUresult cuEventDestroy(CUevent hEvent) {
  return enter(__func__, Needs::Handle, [&](Machine& m, Call&) {
    return m.events.erase(hEvent) != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
  });
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
  return on_stream(__func__, hStream, [&](Machine& m, Call& call, CUstream_st& stream) {
    if (!m.events.contains(hEvent) || hEvent->context != stream.context) {
      return CUDA_ERROR_INVALID_HANDLE;
    }
    hEvent->captured = stream.queue.mark();
    return call.spend(m.config.call_us);
  });
}

CUresult cuEventQuery(CUevent hEvent) {
  return enter(__func__, Needs::Context, [&](Machine& m, Call&) {
    if (!m.events.contains(hEvent)) return CUDA_ERROR_INVALID_HANDLE;
    const auto& marker = hEvent->captured;
    const bool passed = !marker || (is_known(*marker) && marker->get() <= Clock::now());
    return passed ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

CUresult cuEventSynchronize(CUevent hEvent) {
  return enter(__func__, Needs::Context, [&](Machine& m, Call& call) {
    if (!m.events.contains(hEvent)) return CUDA_ERROR_INVALID_HANDLE;
    return hEvent->captured ? call.wait(*hEvent->captured) : CUDA_SUCCESS;
  });
}
