// Exchanges between a warp's lanes, its barrier and fence, and the two functions that a kernel may call.
#include <cstdio>
#include <string_view>

#include "driver/state.h"
#include "executor/formats.h"

namespace emulator {
namespace {

enum class Shuffle { kUp, kDown, kButterfly, kIndex };

// The inputs are the value, a lane or a distance, and a word with the last lane and a mask for segments. A second
// output says whether the source was in range.
template <Shuffle kMode>
void shuffle(Warp& warp, const Instruction& instruction, Mask) {
  const Slot &values = warp.input(instruction, 0), &steps = warp.input(instruction, 1);
  const Slot& limits = warp.input(instruction, 2);
  Slot result, in_range;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int step = steps.lane[lane] & 31, segment = limits.lane[lane] >> 8 & 31;
    const int limit = (lane & segment) | (limits.lane[lane] & 31 & ~segment);
    const int source = kMode == Shuffle::kUp          ? lane - step
                       : kMode == Shuffle::kDown      ? lane + step
                       : kMode == Shuffle::kButterfly ? lane ^ step
                                                      : (lane & segment) | (step & ~segment);
    in_range.lane[lane] = kMode == Shuffle::kUp ? source >= limit : source <= limit;
    result.lane[lane] = values.lane[in_range.lane[lane] ? source : lane];
  }
  warp.output(instruction, 0) = result;
  if (instruction.outputs == 2) warp.output(instruction, 1) = in_range;
}

template <class Format, class Combine>
Operation reduction(Combine) {
  return [](Warp& warp, const Instruction& instruction, Mask) {
    const Slot* values = &warp.input(instruction, 0);
    auto total = value_in<Format>(values, 0);
    for (int lane = 1; lane < kLanes; ++lane) total = Combine{}(total, value_in<Format>(values, lane));
    std::fill_n(warp.output(instruction, 0).lane, kLanes, Format::to(total));
  };
}

// vprintf, for the two conversions that our kernels use. Its arguments are in the thread's own memory.
void print(Warp& warp, const Instruction& instruction, Mask mask) {
  for_each_lane(mask, [&](int lane) {
    std::string_view format = reinterpret_cast<const char*>(warp.wide_input(instruction, 0, lane));
    const uint32_t offset = warp.input(instruction, 1).lane[lane];
    const auto* arguments = reinterpret_cast<const long long*>(warp.local_memory(lane) + offset);
    while (!format.empty()) {
      if (format.starts_with("%s")) {
        printf("%s", reinterpret_cast<const char*>(*arguments++));
        format.remove_prefix(2);
      } else if (format.starts_with("%lld")) {
        printf("%lld", *arguments++);
        format.remove_prefix(4);
      } else if (format.starts_with("%")) {
        throw Fault{"the emulator's printf lacks this conversion", lane};
      } else {
        putchar(format.front());
        format.remove_prefix(1);
      }
    }
    fflush(stdout);
  });
}

void fail_assertion(Warp&, const Instruction&, Mask mask) {
  poison_the_context();
  throw Fault{"device-side assert triggered", __builtin_ctz(mask)};
}

}  // namespace

void define_warp_operations(Operations& all) {
  all["shfl.sync.up.b32"] = shuffle<Shuffle::kUp>;
  all["shfl.sync.down.b32"] = shuffle<Shuffle::kDown>;
  all["shfl.sync.bfly.b32"] = shuffle<Shuffle::kButterfly>;
  all["shfl.sync.idx.b32"] = shuffle<Shuffle::kIndex>;
  all["redux.sync.add.s32"] = all["redux.sync.add.u32"] = reduction<U32>([](auto a, auto b) { return a + b; });
  all["redux.sync.min.s32"] = reduction<S32>([](auto a, auto b) { return std::min(a, b); });
  all["redux.sync.max.s32"] = reduction<S32>([](auto a, auto b) { return std::max(a, b); });
  all["bar.warp.sync"] = [](Warp& warp, const Instruction&, Mask) {
    warp.block.ordering.pass_warp_barrier(warp.index);
  };
  all["fence.proxy.async"] = [](Warp& warp, const Instruction&, Mask) {
    warp.block.ordering.pass_proxy_fence(warp.index);
  };
  all["vprintf"] = print;
  all["__assertfail"] = fail_assertion;
  all["trap"] = [](Warp&, const Instruction&, Mask mask) { throw Fault{"a trap", __builtin_ctz(mask)}; };
}

}  // namespace emulator
