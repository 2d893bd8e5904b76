// A wgmma's result may not be used until its warp has waited for it. The executor computes it at once, and so would
// hide a missing wait. This follows such results through a warp's registers.
#pragma once

#include <algorithm>
#include <vector>

#include "checks/fault.h"
#include "executor/program.h"

namespace emulator {

class UnfinishedResults {
 public:
  explicit UnfinishedResults(uint32_t slots) : group_of_slot_(slots) {}

  bool any() const { return last_started_ > finished_; }

  // Called after `check`, for a wgmma.
  void start(const Instruction& product) {
    last_started_ = open_group_;
    mark_outputs(product, open_group_);
  }

  void commit() { ++open_group_; }

  void wait(uint32_t groups_left) {
    if (open_group_ > groups_left) finished_ = std::max(finished_, open_group_ - 1 - groups_left);
  }

  // A wgmma does not list its sums among its inputs, since it may add to an unfinished result.
  void check(const Instruction& instruction) {
    uint32_t latest = 0;
    for (int input = 0; input < instruction.inputs; ++input) {
      latest = std::max(latest, group_of_slot_[instruction.input_slots()[input]]);
    }
    if (latest > finished_ && !instruction.only_moves) throw Fault{"race: a use of a wgmma's result before the wait"};
    mark_outputs(instruction, latest);
  }

 private:
  void mark_outputs(const Instruction& instruction, uint32_t group) {
    for (int output = 0; output < instruction.outputs; ++output) group_of_slot_[instruction.operands[output]] = group;
  }

  std::vector<uint32_t> group_of_slot_;  // Groups are numbered from 1.
  uint32_t open_group_ = 1, last_started_ = 0, finished_ = 0;
};

}  // namespace emulator
