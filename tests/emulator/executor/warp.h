// The state that instructions work on: a block's memory, and a warp's registers and unfinished work.
#pragma once

#include <deque>
#include <vector>

#include "checks/bounds.h"
#include "checks/unfinished_results.h"
#include "executor/program.h"

namespace emulator {

// Blocks run one after another, in the same state.
struct Block {
  explicit Block(const Launch& launch)
      : launch(launch),
        ordering(launch.threads / kLanes),
        global(ordering),
        shared_bytes(launch.shared_bytes),
        shared(shared_bytes.data(), shared_bytes.size(), true, ordering) {}

  const Launch& launch;
  Ordering ordering;
  GlobalMemory global;
  std::vector<uint8_t> shared_bytes;
  WatchedMemory shared;
};

// Asynchronous work, which a program commits in groups and later waits for.
template <class Item>
class Groups {
 public:
  void add(const Item& item) { open_.push_back(item); }

  void commit() {
    committed_.push_back(std::move(open_));
    open_.clear();
  }

  // Work finishes as late as the program allows.
  template <class Finish>
  void wait(size_t groups_left, const Finish& finish) {
    for (; committed_.size() > groups_left; committed_.pop_front()) {
      for (const Item& item : committed_.front()) finish(item);
    }
  }

 private:
  std::vector<Item> open_;
  std::deque<std::vector<Item>> committed_;
};

struct Copy {
  uint32_t offset, bytes;
  uint8_t values[16];
};

struct ProductRead {
  uint32_t offset, instruction;
};

struct Warp {
  Warp(Block& block, uint32_t index, Slot* slots)
      : block(block),
        index(index),
        slots(slots),
        local(kLanes * block.launch.local_bytes),
        results(block.launch.slots) {}

  Block& block;
  uint32_t index;
  Slot* slots;
  std::vector<uint8_t> local;
  Groups<Copy> copies;
  Groups<ProductRead> product_reads;
  UnfinishedResults results;

  Slot& output(const Instruction& instruction, int number) { return slots[instruction.operands[number]]; }
  const Slot& input(const Instruction& instruction, int number) { return slots[instruction.input_slots()[number]]; }

  uint64_t wide_input(const Instruction& instruction, int number, int lane) {
    const Slot* halves = &input(instruction, number);
    return uint64_t(halves[1].lane[lane]) << 32 | halves[0].lane[lane];
  }

  Access access(const Instruction& instruction, uint32_t lane) const {
    return {block.ordering.now(), uint32_t(&instruction - block.launch.instructions), index, lane};
  }

  uint8_t* local_memory(int lane) { return local.data() + lane * block.launch.local_bytes; }

  void wait_for_copies(size_t groups_left);
  void wait_for_products(size_t groups_left);
};

template <class Function>
void for_each_lane(Mask mask, const Function& function) {
  for (; mask; mask &= mask - 1) function(__builtin_ctz(mask));
}

}  // namespace emulator
