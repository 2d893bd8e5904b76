#include "driver/allocations.h"

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace emulator {
namespace {

constexpr uint64_t kAlignment = 512;
constexpr uint64_t kGap = 4096;  // It follows each allocation, so that a stray access does not land in the next.
constexpr uint64_t kLargest = uint64_t{4} << 30;

// Never destroyed, since torch frees tensors while the process exits.
std::mutex& lock = *new std::mutex;
std::map<uint64_t, Allocation>& allocations = *new std::map<uint64_t, Allocation>;

}  // namespace

uint8_t* allocate(uint64_t size, int device) {
  if (size > kLargest) return nullptr;
  auto* data = static_cast<uint8_t*>(aligned_alloc(kAlignment, (size + kGap + kAlignment) / kAlignment * kAlignment));
  if (!data) return nullptr;
  memset(data, 0xff, size);
  const std::lock_guard guard(lock);
  allocations[reinterpret_cast<uint64_t>(data)] = {data, size, device};
  return data;
}

void release(void* data) {
  const std::lock_guard guard(lock);
  allocations.erase(reinterpret_cast<uint64_t>(data));
  free(data);
}

std::optional<Allocation> allocation_at(uint64_t address) {
  const std::lock_guard guard(lock);
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return std::nullopt;
  const auto& [start, allocation] = *std::prev(after);
  if (address - start >= allocation.size) return std::nullopt;
  return allocation;
}

int& current_device() {
  static thread_local int device = 0;
  return device;
}

// For a graph's replay, which must not use memory that was freed after its capture.
extern "C" bool emulator_is_allocated(uint64_t address) { return allocation_at(address).has_value(); }

}  // namespace emulator
