// What CUDA's two APIs share: the kind of card, errors, and the way to tests/emulator/card.py, which does the work.
#pragma once

#include <cstdint>

namespace emulator {

constexpr int kCudaVersion = 13000, kMultiprocessors = 132, kRegisters = 65536, kStaticSharedBytes = 49152;
constexpr uint64_t kMemoryBytes = uint64_t{80} << 30;

int capability();  // such as 90
int shared_memory_limit();
int device_count();

struct Function {
  const char* name;
  const char* ptx;  // Null for what nvcc compiled, whose PTX card.py reads from the build's folder.
  int device;
  int dynamic_shared_limit;
};

// Triton's blocks and ours have one axis.
struct Shape {
  uint32_t grid[3], threads, shared_bytes;
};

// Each returns whether it succeeded, and has otherwise called `emulator_set_message`.
struct Callbacks {
  bool (*launch)(const Function*, void** parameters, const Shape*, void* stream);
  bool (*record_copy)(void* to, const void* from, uint64_t bytes, void* stream);
  bool (*record_fill)(void* to, int value, uint64_t bytes, void* stream);
  bool (*begin_capture)(void* graph, void* stream);
  bool (*end_capture)();
  bool (*replay)(void* graph);
};

extern "C" Callbacks emulator_callbacks;

// What both APIs give as the text of an error.
extern "C" void emulator_set_message(const char* message);
const char* message();

// After a kernel's assertion has failed, so does every later call.
void poison_the_context();
bool context_is_poisoned();

// For streams, events and graphs, which need only differ.
void* new_handle();

}  // namespace emulator
