// The part of CUDA's driver that Triton's launcher calls. The library has the real driver's name.
#include <cuda.h>

#include <cstring>

#include "driver/allocations.h"
#include "driver/state.h"

using namespace emulator;

namespace {

CUresult fail(CUresult error, const char* why) {
  emulator_set_message(why);
  return error;
}

template <class Target, class Value>
CUresult give(Target* target, Value value) {
  *target = Target(value);
  return CUDA_SUCCESS;
}

uintptr_t context_of(int device) { return 1 + device; }

}  // namespace

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, kCudaVersion); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, message()); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return give(value, shared_memory_limit());
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return give(value, capability() / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return give(value, capability() % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return give(value, kMultiprocessors);
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return give(value, kRegisters);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return give(value, 32);
    default: return give(value, 0);
  }
}

CUresult cuCtxGetCurrent(CUcontext* context) { return give(context, context_of(current_device())); }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, current_device()); }
CUresult cuCtxGetLimit(size_t* value, CUlimit) { return give(value, 0); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return give(context, context_of(device)); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, true);
}

// A module is its PTX. Modules and functions are never freed, so a function's address names it for good.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return give(module, strdup(static_cast<const char*>(image)));
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return give(function,
              new Function{strdup(name), reinterpret_cast<char*>(module), current_device(), kStaticSharedBytes});
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  return give(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    return fail(CUDA_ERROR_INVALID_VALUE, "the emulator lacks this attribute of a function");
  }
  return give(&reinterpret_cast<Function*>(function)->dynamic_shared_limit, value);
}

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

// Triton asks for a tensor's address on the device, to refuse one that is on the host.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr address) {
  if (!allocation_at(address)) return fail(CUDA_ERROR_INVALID_VALUE, "not an address on a card");
  return give(static_cast<CUdeviceptr*>(value), address);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction handle, void** parameters, void**) {
  const auto* function = reinterpret_cast<const Function*>(handle);
  if (context_is_poisoned()) return CUDA_ERROR_ASSERT;
  if (function->device != current_device()) return fail(CUDA_ERROR_INVALID_HANDLE, "the function is another card's");
  if (int(launch->sharedMemBytes) > function->dynamic_shared_limit) {
    return fail(CUDA_ERROR_INVALID_VALUE, "the launch asks for more shared memory than its function may have");
  }
  const Shape shape{{launch->gridDimX, launch->gridDimY, launch->gridDimZ}, launch->blockDimX, launch->sharedMemBytes};
  return emulator_callbacks.launch(function, parameters, &shape, launch->hStream) ? CUDA_SUCCESS
                                                                                  : CUDA_ERROR_LAUNCH_FAILED;
}

}  // extern "C"
