#include "executor/formats.h"

namespace emulator {

void assign_some_lanes(Slot& to, const Slot& from, Mask mask) {
  for (int lane = 0; lane < kLanes; ++lane) to.lane[lane] = mask >> lane & 1 ? from.lane[lane] : to.lane[lane];
}

void define(Operations& operations, const std::string& pattern, const char* type, Operation operation) {
  std::string name = pattern;
  if (const size_t star = name.find('*'); star != std::string::npos) name.replace(star, 1, type);
  operations[name] = operation;
}

// Null if there is none of that name.
extern "C" Operation emulator_find_operation(const char* name) {
  static const Operations operations = [] {
    Operations all;
    define_integer_operations(all);
    define_float_operations(all);
    define_memory_operations(all);
    define_matrix_operations(all);
    define_warp_operations(all);
    return all;
  }();
  const auto found = operations.find(name);
  return found == operations.end() ? nullptr : found->second;
}

}  // namespace emulator
