// The two places where a job (Sample, Pack or CheckLayout) can run.
#pragma once

#include <string>

#include "packing.h"
#include "sampling.h"

namespace mlmfast {

template <class Runner>
void run(const Runner& runner, const CheckLayout& check) {
  runner(check, 1);
}

template <class Job>
void run_on_host(const Job& job, int threads);

// Only enqueues: it neither allocates nor waits, so a CUDA graph can capture it.
template <class Job>
void run_on_device(const Job& job, int device, uintptr_t stream);

// CUDA's reason why no job can run there, such as a driver that is older than nvcc. Empty if they can.
std::string try_device(int device);

}  // namespace mlmfast
