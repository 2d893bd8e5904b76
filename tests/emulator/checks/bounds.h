// Finds the memory that an address lies in, and refuses a stray or misaligned one.
#pragma once

#include <deque>

#include "checks/races.h"
#include "driver/allocations.h"

namespace emulator {

inline void check_bounds(uint64_t offset, uint32_t bytes, uint64_t size, int lane) {
  if (offset >= size || bytes > size - offset) throw Fault{"an access out of bounds", lane};
  if (offset & (bytes - 1)) throw Fault{"a misaligned access", lane};
}

// The allocations that one launch has touched.
class GlobalMemory {
 public:
  explicit GlobalMemory(const Ordering& ordering) : ordering_(ordering) {}

  WatchedMemory& holding(uint64_t address, int lane) {
    if (!latest_ || !holds(*latest_, address)) latest_ = &find(address, lane);
    return *latest_;
  }

 private:
  static bool holds(const WatchedMemory& memory, uint64_t address) {
    return address - reinterpret_cast<uint64_t>(memory.data()) < memory.size();
  }

  WatchedMemory& find(uint64_t address, int lane) {
    for (WatchedMemory& memory : touched_) {
      if (holds(memory, address)) return memory;
    }
    const std::optional<Allocation> allocation = allocation_at(address);
    if (!allocation) throw Fault{"an access out of bounds", lane};
    if (allocation->device != current_device()) throw Fault{"an access to the host's or another card's memory", lane};
    return touched_.emplace_back(allocation->data, allocation->size, false, ordering_);
  }

  const Ordering& ordering_;
  std::deque<WatchedMemory> touched_;
  WatchedMemory* latest_ = nullptr;
};

}  // namespace emulator
