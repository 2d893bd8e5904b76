// Running a kernel's tasks on torch's own threads.
#pragma once

#include <cstdint>

namespace mlmfast::cpu {

// GOMP_parallel of the OpenMP runtime that torch has loaded: a pool of our own would spin against torch's. It is
// found at run time, so neither the compiler nor its OpenMP has to match torch's. Without it, each call starts threads.
using OpenMpParallel = void (*)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);
void use_openmp(OpenMpParallel parallel);

using Task = void (*)(const void* context, int64_t index, float* scratch);

// Runs tasks 0 to count - 1, each on whichever thread is free. A thread has `scratch_floats` of its own, uninitialised.
void run_tasks(Task task, const void* context, int64_t count, int threads, int64_t scratch_floats);

// Uninitialised floats that start on a cache line.
class Buffer {
 public:
  explicit Buffer(int64_t floats);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  float* const data;
};

}  // namespace mlmfast::cpu
