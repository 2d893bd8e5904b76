// The cards' memory, which is the host's.
#pragma once

#include <cstdint>
#include <optional>

namespace emulator {

constexpr int kPinnedHostMemory = -1;

struct Allocation {
  uint8_t* data;
  uint64_t size;
  int device;  // or kPinnedHostMemory
};

// Null if the host has no room. Each byte starts as 0xff, which is NaN as a float of any width, and -1 as an integer.
uint8_t* allocate(uint64_t size, int device);
void release(void* data);
std::optional<Allocation> allocation_at(uint64_t address);

// Of the calling thread.
int& current_device();

}  // namespace emulator
