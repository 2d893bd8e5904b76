// Which earlier accesses are certain to have happened, however a card schedules its threads.
//
// The executor runs one warp at a time, which is one legal order among many. So no check looks at what happened to
// come first. Two accesses are ordered only if one thread made both, or if a barrier that both threads took lies
// between them. The lanes of a warp are not assumed to move together, and two blocks are never ordered.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace emulator {

constexpr uint32_t kSeveralLanes = 63, kSeveralWarps = 63;

struct Access {
  uint32_t time;  // 0 means never.
  uint32_t instruction : 20;
  uint32_t warp : 6;
  uint32_t lane : 6;
};

// Its clock advances at every barrier and fence, and from one block to the next.
class Ordering {
 public:
  explicit Ordering(int warps) : warps_(warps) {}

  uint32_t now() const { return now_; }

  void start_block() { block_start_ = block_barrier_ = ++now_; }
  void pass_warp_barrier(int warp) { warps_[warp].barrier = ++now_; }

  void pass_block_barrier() {
    block_barrier_ = ++now_;
    for (WarpTimes& warp : warps_) {
      warp.fence_known_to_all = warp.fence;
      fenced_for_all_ = std::max(fenced_for_all_, warp.barrier_before_fence);
    }
  }

  void pass_proxy_fence(int warp) {
    warps_[warp].fence = ++now_;
    warps_[warp].barrier_before_fence = block_barrier_;
  }

  bool is_of_this_block(Access access) const { return access.time >= block_start_; }
  bool is_of_an_earlier_block(Access access) const { return access.time != 0 && access.time < block_start_; }

  // Whether an access of this block could coincide with the present one.
  bool is_concurrent(Access earlier, Access present) const {
    if (earlier.time < block_barrier_) return false;
    if (earlier.warp != present.warp) return true;
    const bool is_one_thread = earlier.lane == present.lane && earlier.lane != kSeveralLanes;
    return !is_one_thread && earlier.time >= warps_[present.warp].barrier;
  }

  // Whether a proxy fence lies after a store and before a wgmma of `warp`. Any thread's fence will do, if barriers
  // put it there.
  bool is_fenced(Access store, uint32_t warp) const {
    if (store.time < fenced_for_all_ || store.time < warps_[warp].barrier_before_fence) return true;
    const WarpTimes& writer = warps_[store.warp];
    return store.time < (store.warp == warp ? writer.fence : writer.fence_known_to_all);
  }

 private:
  struct WarpTimes {
    uint32_t barrier = 0, fence = 0, barrier_before_fence = 0, fence_known_to_all = 0;
  };

  std::vector<WarpTimes> warps_;
  uint32_t now_ = 0, block_start_ = 0, block_barrier_ = 0, fenced_for_all_ = 0;
};

}  // namespace emulator
