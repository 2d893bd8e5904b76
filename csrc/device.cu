// The device build: a Team is a thread block.
#include "runners.h"

#include <cuda_runtime.h>

#include <cub/block/block_scan.cuh>
#include <stdexcept>
#include <string>

// Before CUDA 11.7, each thread copies a kernel's argument.
#if CUDART_VERSION >= 11070
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

namespace mlmfast {
namespace {

constexpr int kThreads = 256;
static_assert(kThreads < 1024, "WriteSequence counts a Team's threads in ten bits");

struct Larger {
  __device__ int32_t operator()(int32_t a, int32_t b) const { return a > b ? a : b; }
};

struct ThreadBlock {
  using Scan = cub::BlockScan<int32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  Scan::TempStorage& storage;

  __device__ int32_t rank() const { return threadIdx.x; }
  __device__ int32_t size() const { return kThreads; }
  __device__ void sync() const { __syncthreads(); }

  __device__ int32_t exclusive_sum(int32_t value, int32_t& total) const {
    int32_t before;
    Scan(storage).ExclusiveSum(value, before, total);
    sync();  // The next scan reuses the storage.
    return before;
  }

  __device__ int32_t max(int32_t value) const {
    int32_t so_far, overall;
    Scan(storage).InclusiveScan(value, so_far, Larger{}, overall);
    sync();
    return overall;
  }
};

template <class Stage>
__global__ void __launch_bounds__(kThreads) run_stage(const GRID_CONSTANT Stage stage) {
  __shared__ ThreadBlock::Scan::TempStorage storage;
  ThreadBlock team{storage};
  stage(team, blockIdx.x);
}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

struct DeviceRunner {
  cudaStream_t stream;

  template <class Stage>
  void operator()(const Stage& stage, int32_t teams) const {
    run_stage<<<teams, kThreads, 0, stream>>>(stage);
    check(cudaGetLastError());
  }
};

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

}  // namespace

template <class Job>
void run_on_device(const Job& job, int device, uintptr_t stream) {
  const DeviceGuard guard(device);
  run(DeviceRunner{reinterpret_cast<cudaStream_t>(stream)}, job);
}

std::string try_device(int device) {
  try {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;  // Asking for them loads the code, as a launch would.
    check(cudaFuncGetAttributes(&attributes, run_stage<CheckLayout>));
    return "";
  } catch (const std::runtime_error& error) {
    cudaGetLastError();
    return error.what();
  }
}

template void run_on_device(const Sample&, int, uintptr_t);
template void run_on_device(const Pack&, int, uintptr_t);
template void run_on_device(const CheckLayout&, int, uintptr_t);

}  // namespace mlmfast
