#pragma once

#include <cstdint>

namespace emulator {

// Thrown by a check. The executor adds where it was.
struct Fault {
  const char* what;
  int lane = 0;
  int32_t earlier_instruction = -1;
};

}  // namespace emulator
