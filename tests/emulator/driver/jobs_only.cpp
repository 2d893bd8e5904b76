// The installed native module has CUDA's runtime linked into it, where nothing can stand in for it. So the sampler and
// the packer are built once more, without a runtime. This leaves the CPU's kernels out of that second module.
#include "cpu/binding.h"

void mlmfast::cpu::bind(pybind11::module_) {}
