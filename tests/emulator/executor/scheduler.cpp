// Runs a launch: one block after another, and in a block one warp after another, from barrier to barrier.
#include <algorithm>

#include "executor/warp.h"

namespace emulator {
namespace {

constexpr uint32_t kEnded = ~uint32_t{0};
constexpr uint64_t kMostInstructionsInBlock = 500'000'000;

// Lanes of one warp that are at the same instruction. A branch splits a path, and paths that meet become one again.
struct Path {
  Mask lanes;
  uint32_t next;
  bool awaits_the_others;
};

class Scheduler {
 public:
  Scheduler(const Launch& launch, Outcome& outcome) : launch_(launch), outcome_(outcome), block_(launch) {
    static thread_local std::vector<Slot> register_file;  // Kept, since new pages would cost more than most launches.
    const uint32_t count = launch.threads / kLanes;
    register_file.resize(std::max(register_file.size(), size_t(count) * launch.slots));
    for (uint32_t index = 0; index < count; ++index) {
      warps_.emplace_back(block_, index, register_file.data() + size_t(index) * launch.slots);
      initialize_registers(warps_.back());
    }
    if (launch.runs_backwards) {
      for (uint32_t index = count; index-- > 0;) order_.push_back(&warps_[index]);
    } else {
      for (Warp& warp : warps_) order_.push_back(&warp);
    }
  }

  void run() {
    const uint32_t blocks = launch_.grid[0] * launch_.grid[1] * launch_.grid[2];
    for (uint32_t turn = 0; turn < blocks; ++turn) {
      outcome_.block = launch_.runs_backwards ? blocks - 1 - turn : turn;
      run_block();
    }
  }

 private:
  void initialize_registers(Warp& warp) const {
    for (uint32_t slot = 0; slot < launch_.slots; ++slot) {
      std::fill_n(warp.slots[slot].lane, kLanes, launch_.initial_values[slot]);
    }
    for (uint32_t lane = 0; lane < kLanes; ++lane) {
      warp.slots[kThreadIndex].lane[lane] = warp.index * kLanes + lane;
      warp.slots[kLaneIndex].lane[lane] = lane;
      warp.slots[kThreadCount].lane[lane] = launch_.threads;
      for (int axis = 0; axis < kAxes; ++axis) warp.slots[kBlockCount + axis].lane[lane] = launch_.grid[axis];
    }
  }

  void run_block() {
    block_.ordering.start_block();
    instruction_limit_ = outcome_.warp_instructions + kMostInstructionsInBlock;
    for (uint32_t axis = 0, rest = outcome_.block; axis < kAxes; rest /= launch_.grid[axis++]) {
      for (Warp& warp : warps_) std::fill_n(warp.slots[kBlockIndex + axis].lane, kLanes, rest % launch_.grid[axis]);
    }
    for (uint32_t start = 0; start != kEnded; block_.ordering.pass_block_barrier()) {
      const uint32_t reached = run_warp(*order_.front(), start);
      for (size_t turn = 1; turn < order_.size(); ++turn) {
        if (run_warp(*order_[turn], start) != reached) throw Fault{"the warps do not meet at one barrier"};
      }
      start = reached;
    }
    for (Warp& warp : warps_) {  // What is still in flight must not be blamed on the next block.
      warp.copies.commit();
      warp.wait_for_copies(0);
      warp.product_reads.commit();
      warp.results.commit();
      warp.wait_for_products(0);
    }
  }

  // Returns the instruction after the barrier that the warp has reached, or kEnded.
  uint32_t run_warp(Warp& warp, uint32_t start) {
    outcome_.thread = warp.index * kLanes;
    paths_.assign(1, {kAllLanes, start, false});
    while (!paths_.empty()) {
      Path path = take_earliest_path();
      if (follow(warp, path)) return path.next;
      if (path.lanes) add_path(path);
      if (outcome_.warp_instructions > instruction_limit_) throw Fault{"no end in sight"};
    }
    return kEnded;
  }

  // The path that is furthest behind runs first, so that it catches up with the others.
  Path take_earliest_path() {
    const auto rank = [](const Path& path) { return std::pair(path.awaits_the_others, path.next); };
    const auto earliest = std::ranges::min_element(paths_, {}, rank);
    if (earliest->awaits_the_others) throw Fault{"an instruction for the whole warp lacks some lanes"};
    const Path path = *earliest;
    paths_.erase(earliest);
    return path;
  }

  void add_path(Path path) {
    const auto same = std::ranges::find(paths_, path.next, &Path::next);
    if (same == paths_.end()) {
      paths_.push_back(path);
    } else {
      *same = {same->lanes | path.lanes, path.next, false};
    }
  }

  // Runs a path until it branches, ends, meets another or must wait for one. True if it has passed a block's barrier.
  bool follow(Warp& warp, Path& path) {
    uint32_t meeting = kEnded;
    for (const Path& other : paths_) {
      if (other.next > path.next) meeting = std::min(meeting, other.next);
    }
    while (path.next != meeting) {
      const Instruction& instruction = launch_.instructions[path.next];
      outcome_.instruction = path.next;
      if (instruction.needs_all_lanes && path.lanes != kAllLanes) {
        path.awaits_the_others = true;
        return false;
      }
      const Mask mask = path.lanes & guard_of(warp, instruction);
      ++path.next;
      ++outcome_.warp_instructions;
      if (!mask) continue;
      if (instruction.needs_all_lanes && mask != kAllLanes) {
        throw Fault{"a guard splits an instruction for the whole warp"};
      }
      launch_.reached[path.next - 1] = true;
      if (instruction.control == Control::kNext) {
        if (warp.results.any()) warp.results.check(instruction);
        instruction.operation(warp, instruction, mask);
        continue;
      }
      if (instruction.control == Control::kBarrier) return true;
      if (instruction.control == Control::kBranch) add_path({mask, instruction.target, false});
      path.lanes &= ~mask;
      return false;
    }
    return false;
  }

  static Mask guard_of(const Warp& warp, const Instruction& instruction) {
    if (instruction.guard < 0) return kAllLanes;
    const Slot& predicate = warp.slots[instruction.guard];
    Mask holds = 0;
    for (int lane = 0; lane < kLanes; ++lane) holds |= (predicate.lane[lane] & 1) << lane;
    return instruction.negates_guard ? ~holds : holds;
  }

  const Launch& launch_;
  Outcome& outcome_;
  Block block_;
  std::deque<Warp> warps_;
  std::vector<Warp*> order_;
  std::vector<Path> paths_;  // of the warp that is running
  uint64_t instruction_limit_ = 0;
};

}  // namespace

extern "C" void emulator_run(const Launch* launch, Outcome* outcome) {
  *outcome = {};
  try {
    Scheduler(*launch, *outcome).run();
  } catch (const Fault& fault) {
    outcome->fault = fault.what;
    outcome->earlier_instruction = fault.earlier_instruction;
    outcome->thread += fault.lane;
  }
}

}  // namespace emulator
