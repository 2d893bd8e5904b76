// The part of CUDA's runtime that torch and csrc/device.cu call. Preloading puts it in front of the real one.
//
// Work is done at once, so no stream or event ever has anything to wait for.
#include <cuda_runtime_api.h>

#include <cstring>
#include <unordered_map>

#include "driver/allocations.h"
#include "driver/state.h"

using namespace emulator;

namespace {

struct Capture {
  cudaStream_t stream;
  cudaGraph_t graph;
};

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

std::optional<Capture> capture;
thread_local cudaError_t last_error;
thread_local Configuration pushed;

// Libraries register their kernels while they load, perhaps before this file's globals exist.
std::unordered_map<const void*, Function>& functions() {
  static auto& all = *new std::unordered_map<const void*, Function>;
  return all;
}

cudaError_t fail(cudaError_t error, const char* why) {
  emulator_set_message(why);
  return last_error = error;
}

cudaError_t status(bool succeeded = true) {
  if (context_is_poisoned()) return last_error = cudaErrorAssert;
  return succeeded ? cudaSuccess : last_error = cudaErrorLaunchFailure;
}

cudaError_t wait() {
  return capture ? fail(cudaErrorStreamCaptureUnsupported, "a wait for the card during capture") : status();
}

cudaError_t allocate_on(int device, void** data, size_t size) {
  *data = allocate(size, device);
  return *data ? cudaSuccess : fail(cudaErrorMemoryAllocation, "out of memory");
}

template <class Target, class Value>
cudaError_t give(Target* target, Value value) {
  if (target) *target = Target(value);
  return cudaSuccess;
}

}  // namespace

extern "C" {

// Errors

cudaError_t cudaPeekAtLastError() { return context_is_poisoned() ? cudaErrorAssert : last_error; }

cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}

const char* cudaGetErrorString(cudaError_t) { return message(); }
const char* cudaGetErrorName(cudaError_t) { return "cudaError"; }

// Devices

cudaError_t cudaDriverGetVersion(int* version) { return give(version, kCudaVersion); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, kCudaVersion); }
cudaError_t cudaGetDeviceCount(int* count) { return give(count, device_count()); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device()); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
cudaError_t cudaDeviceSynchronize() { return wait(); }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice, "invalid device ordinal");
  return give(&current_device(), device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, "Emulated card");
  properties->major = capability() / 10;
  properties->minor = capability() % 10;
  properties->totalGlobalMem = kMemoryBytes;
  properties->multiProcessorCount = kMultiprocessors;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->regsPerMultiprocessor = kRegisters;
  properties->sharedMemPerBlock = kStaticSharedBytes;
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = shared_memory_limit();
  return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void** data, size_t size) { return allocate_on(current_device(), data, size); }
cudaError_t cudaHostAlloc(void** data, size_t size, unsigned) { return allocate_on(kPinnedHostMemory, data, size); }
cudaError_t cudaFreeHost(void* data) { return cudaFree(data); }

cudaError_t cudaFree(void* data) {
  release(data);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  *unused = *total = kMemoryBytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  *attributes = {};
  if (const auto allocation = allocation_at(reinterpret_cast<uint64_t>(data))) {
    attributes->device = allocation->device;
    attributes->type = allocation->device == kPinnedHostMemory ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (capture) return status(emulator_callbacks.record_copy(to, from, bytes, stream));
  memmove(to, from, bytes);
  return status();
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  memmove(to, from, bytes);
  return wait();
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (capture) return status(emulator_callbacks.record_fill(to, value, bytes, stream));
  memset(to, value, bytes);
  return status();
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return give(stream, new_handle()); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait(); }
cudaError_t cudaStreamQuery(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return give(event, new_handle()); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t, cudaStream_t, unsigned) { return cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait(); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }

// Time is not emulated: everything takes a millisecond.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return give(milliseconds, 1); }

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  capture = Capture{stream, static_cast<cudaGraph_t>(new_handle())};
  return status(emulator_callbacks.begin_capture(capture->graph, stream));
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  if (!capture) return fail(cudaErrorIllegalState, "no capture has begun");
  *graph = capture->graph;
  capture.reset();
  return status(emulator_callbacks.end_capture());
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* state) {
  const bool is_capturing = capture && capture->stream == stream;
  return give(state, is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* state, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  const cudaGraph_t captured = capture ? capture->graph : nullptr;
  give(id, captured);
  give(graph, captured);
  give(dependencies, 0);
  return cudaStreamIsCapturing(stream, state);
}

// An executable graph has its graph's handle, and outlives it.
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return give(executable, graph);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) { return status(emulator_callbacks.replay(graph)); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return give(count, 1); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }

// Launches, with the functions that nvcc's host code calls

void** __cudaRegisterFatBinary(void*) { return static_cast<void**>(new_handle()); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void**) { return true; }
void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) { functions()[stub] = {.name = name}; }
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) { return give(kernel, stub); }
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }

cudaError_t __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void* stream) {
  pushed = {grid, block, shared_bytes, stream};
  return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** parameters, size_t shared_bytes,
                             cudaStream_t stream) {
  const Shape shape{{grid.x, grid.y, grid.z}, block.x, uint32_t(shared_bytes)};
  return status(emulator_callbacks.launch(&functions()[stub], parameters, &shape, stream));
}

cudaError_t __cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** parameters, size_t shared_bytes,
                               cudaStream_t stream) {
  return cudaLaunchKernel(stub, grid, block, parameters, shared_bytes, stream);
}

}  // extern "C"
