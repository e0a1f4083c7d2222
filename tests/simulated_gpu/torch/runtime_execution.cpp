// The runtime API's streams and events. Every stream is non-blocking, and none is captured.

#include "runtime_call.h"

using namespace simulated_gpu;

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  *leastPriority = 0;
  *greatestPriority = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags, int priority) {
  return in_context([&](Machine& m, Entry&) {
    if (flags != cudaStreamNonBlocking) return CUDA_ERROR_NOT_SUPPORTED;
    *pStream = m.create_stream(runtime_device(), Creator::Runtime);
    (*pStream)->priority = priority;
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaStreamGetPriority(cudaStream_t hStream, int* priority) {
  return on_runtime_stream(hStream, [&](Machine&, Entry&, const Stream& stream) {
    *priority = stream.priority;
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return on_runtime_stream(stream, [](Machine& m, Entry& entry, Stream& awaited) {
    return m.synchronize(entry, awaited.mark());
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return on_runtime_stream(stream, [](Machine& m, Entry& entry, Stream& asked) {
    const bool is_busy = m.is_timed() && asked.idle_from > Clock::now();
    return is_busy ? CUDA_ERROR_NOT_READY : m.synchronize(entry, asked.mark());
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return on_runtime_stream(stream, [&](Machine& m, Entry&, Stream& waiting) {
    return m.wait_for_event(waiting, event);
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/,
                                  cudaStreamCaptureStatus* pCaptureStatus) {
  *pCaptureStatus = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* /*id_out*/, cudaGraph_t* /*graph_out*/,
                                     const cudaGraphNode_t** /*dependencies_out*/,
                                     const cudaGraphEdgeData** /*edgeData_out*/,
                                     std::size_t* /*numDependencies_out*/) {
#else
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* /*id_out*/, cudaGraph_t* /*graph_out*/,
                                     const cudaGraphNode_t** /*dependencies_out*/,
                                     std::size_t* /*numDependencies_out*/) {
#endif
  return cudaStreamIsCapturing(stream, captureStatus_out);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return in_context([&](Machine& m, Entry&) {
    *event = m.create_event(runtime_device(), false);
    return CUDA_SUCCESS;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Entry entry;
  return report(machine().events.erase(event) != 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return on_runtime_stream(
      stream, [&](Machine& m, Entry&, Stream& marked) { return m.record(event, marked); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Entry entry;
  return report(machine().query(event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Entry entry;
  return report(machine().synchronize(entry, event));
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  const Entry entry;
  if (!start->recorded || !end->recorded) return report(CUDA_ERROR_INVALID_HANDLE);
  const auto elapsed = end->recorded->time - start->recorded->time;
  *ms = std::chrono::duration<float, std::milli>(elapsed).count();
  return cudaSuccess;
}
}
