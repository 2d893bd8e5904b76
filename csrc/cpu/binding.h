// The CPU kernels' part of the Python module. Each is a function of (arguments by name, instruction set, threads).
#pragma once

#include <pybind11/pybind11.h>

#include "arguments.h"

namespace mlmfast::cpu {

void bind(py::module_ module);
void bind_prepared(py::module_ module);

// By its place among those that this processor has.
const Kernels& kernels_of(size_t instruction_set);

template <class Job, class Read>
void define(py::module_& module, const char* name, Kernel<Job> Kernels::* kernel, Read read) {
  module.def(name, [=](const py::dict& fields, size_t instruction_set, int threads) {
    const Kernels& kernels = kernels_of(instruction_set);
    const auto job = read(Arguments(fields));
    const py::gil_scoped_release release;
    (kernels.*kernel)(job, threads);
  });
}

}  // namespace mlmfast::cpu
