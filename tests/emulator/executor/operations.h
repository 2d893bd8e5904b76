// Every operation that the executor has, by the name under which the decoder asks for it.
#pragma once

#include <string>
#include <unordered_map>

#include "executor/warp.h"

namespace emulator {

using Operations = std::unordered_map<std::string, Operation>;

void define_integer_operations(Operations&);
void define_float_operations(Operations&);
void define_memory_operations(Operations&);
void define_matrix_operations(Operations&);
void define_warp_operations(Operations&);

}  // namespace emulator
