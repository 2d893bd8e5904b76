#include "driver/state.h"

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace emulator {
namespace {

char latest_message[900];  // Triton copies it into 1,024 bytes, unchecked.
std::atomic<bool> is_poisoned;

}  // namespace

Callbacks emulator_callbacks;

int capability() { return atoi(getenv("MLMFAST_EMULATED_CARD") + std::string_view("sm_").size()); }

int shared_memory_limit() {
  switch (capability()) {
    case 75: return 65'536;
    case 80: return 166'912;
    case 90:
    case 100: return 232'448;
    default: return 101'376;
  }
}

// One, unless CUDA_VISIBLE_DEVICES lists more or none.
int device_count() {
  const char* visible = getenv("CUDA_VISIBLE_DEVICES");
  if (!visible) return 1;
  const std::string_view list = visible;
  return list.empty() ? 0 : 1 + std::ranges::count(list, ',');
}

void emulator_set_message(const char* message) { snprintf(latest_message, sizeof latest_message, "%s", message); }
const char* message() { return latest_message; }

void poison_the_context() { is_poisoned = true; }
bool context_is_poisoned() { return is_poisoned; }

void* new_handle() {
  static std::atomic<uintptr_t> latest = 0x1000;
  return reinterpret_cast<void*>(latest += 16);
}

}  // namespace emulator
