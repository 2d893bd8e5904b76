// A decoded kernel, a launch of it, and the launch's outcome. tests/emulator/native.py mirrors these structures.
#pragma once

#include <cstdint>

namespace emulator {

constexpr int kLanes = 32;
using Mask = uint32_t;  // a bit for each lane
constexpr Mask kAllLanes = ~Mask{0};

// 32 bits for each lane of a warp. A 64-bit register is two slots, the low half first. A predicate holds 0 or 1.
struct alignas(32) Slot {
  uint32_t lane[kLanes];
};

// The first registers of every kernel, in native.py's order. The last two have a register for each of the grid's axes.
constexpr int kAxes = 3;
enum SpecialRegister { kThreadIndex, kLaneIndex, kThreadCount, kBlockIndex, kBlockCount = kBlockIndex + kAxes };

// A generic address has its space in its top byte, and 0 there for global memory.
enum class Space : uint8_t { kGeneric, kGlobal, kShared, kLocal, kParameter };
constexpr int kSpaceShift = 56;

enum class Control : uint8_t { kNext, kBranch, kExit, kBarrier };

struct Warp;
struct Instruction;
using Operation = void (*)(Warp&, const Instruction&, Mask);

struct Instruction {
  Operation operation;       // Only for Control::kNext.
  const uint32_t* operands;  // Slots: the outputs, then the inputs. A constant is a register that nobody writes.
  uint16_t outputs, inputs;
  int32_t guard;    // The slot of its predicate, or -1.
  uint32_t target;  // of a branch
  Control control;
  bool negates_guard;
  bool needs_all_lanes;
  bool only_moves;  // ptxas removes such moves, so they may name a product's unfinished result.

  // Of a load, a store or a copy.
  Space space;
  uint8_t element_bytes;
  bool is_signed, is_volatile, has_wide_outputs;
  bool transposes;  // ldmatrix and stmatrix

  const uint32_t* input_slots() const { return operands + outputs; }
};

struct Launch {
  const Instruction* instructions;
  const uint32_t* initial_values;  // of each slot, in all lanes
  const uint8_t* parameters;
  uint32_t slots, parameter_bytes, shared_bytes, local_bytes;
  uint32_t grid[kAxes], threads;
  bool runs_backwards;  // The order of blocks, and of a block's warps, which no result may depend on.
  uint8_t* reached;     // The executor sets a byte for each instruction that ran.
};

struct Outcome {
  const char* fault;  // Null if there was none. The first fault ends a launch.
  int32_t instruction, earlier_instruction;  // The second is a race's other side, or -1.
  uint32_t block, thread;
  uint64_t warp_instructions;
};

}  // namespace emulator
