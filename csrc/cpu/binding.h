// The CPU kernels' part of the Python module.
#pragma once

#include <pybind11/pybind11.h>

namespace mlmfast::cpu {

void bind(pybind11::module_ module);

}  // namespace mlmfast::cpu
