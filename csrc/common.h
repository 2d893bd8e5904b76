// What sampling and packing share: views of the caller's memory, sequence extents, and faults.
//
// Every algorithm is written once, as a function of a Team: the threads that work on one sequence.
// A Team offers rank(), size(), sync(), exclusive_sum(value, total) and max(value). On the device it
// is a thread block (device.cu); on the host it is one thread (host.cpp). With integer arithmetic
// alone, the two builds give identical results.
#pragma once

#undef NDEBUG  // A device assertion is how a launch that nobody waits for reports bad input.
#include <cassert>
#include <cstdint>
#include <cstdio>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ inline
#else
#define HOST_DEVICE inline
#endif

namespace mlmfast {

HOST_DEVICE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
HOST_DEVICE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

// An optional array of bool, int32 or int64, so that no caller pays a launch for a conversion.
struct Integers {
  const void* data;
  int width;

  HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  HOST_DEVICE int64_t operator[](int64_t index) const {
    if (width == 8) return static_cast<const int64_t*>(data)[index];
    if (width == 4) return static_cast<const int32_t*>(data)[index];
    return static_cast<const uint8_t*>(data)[index];
  }
};

// In the order of mlmfast/kernels/native.py. Of several faults, the lowest is the one reported.
enum Fault { kBoundary, kLength, kTokenId, kTypeId, kPosition, kTokenCount, kLabel, kLabelCount };

HOST_DEVICE const char* describe(Fault fault) {
  switch (fault) {
    case kBoundary: return "cu_seqlens must rise from 0, and holds";
    case kLength: return "a sequence's length is";
    case kTokenId: return "input_ids holds";
    case kTypeId: return "token_type_ids holds";
    case kPosition: return "position_ids holds";
    case kTokenCount: return "a sequence's number of tokens is";
    case kLabel: return "labels holds";
    default: return "max_labels is too small: the number of labels is";
  }
}

constexpr int kFaultShift = 40;
constexpr uint64_t kNoFault = ~uint64_t{0};

struct Faults {
  uint64_t* first;  // kNoFault, or (fault << kFaultShift) | the index at which it was found
  bool assert_on_device;

  HOST_DEVICE bool any() const { return *first != kNoFault; }

  // Whether 0 <= value <= most. The fault is reported if not.
  HOST_DEVICE bool check(Fault fault, int64_t index, int64_t value, int64_t most) const {
    if (0 <= value && value <= most) return true;
    const uint64_t record = (uint64_t(fault) << kFaultShift) | uint64_t(index);
#ifdef __CUDA_ARCH__
    const uint64_t earlier = atomicMin(reinterpret_cast<unsigned long long*>(first), record);
    if (assert_on_device && earlier == kNoFault) {
      printf("mlmfast: %s %lld, outside 0 to %lld\n", describe(fault), (long long)value, (long long)most);
      assert(false && "mlmfast: an input is out of range; standard output names it");
    }
#else
    uint64_t seen = __atomic_load_n(first, __ATOMIC_RELAXED);
    while (record < seen &&
           !__atomic_compare_exchange_n(first, &seen, record, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
#endif
    return false;
  }
};

struct Extent {
  int64_t start;
  int32_t length;
};

// How a flat array of `tokens` entries divides into sequences.
struct Layout {
  Integers cu_seqlens;  // Absent: rows of `max_length` entries, of which the last may be short.
  int32_t sequences;
  int32_t tokens;
  int32_t max_length;

  // Never leaves the array, whatever cu_seqlens holds.
  HOST_DEVICE Extent extent(int32_t sequence) const {
    int64_t start = cu_seqlens ? cu_seqlens[sequence] : int64_t(sequence) * max_length;
    int64_t end = cu_seqlens ? cu_seqlens[sequence + 1] : start + max_length;
    start = smaller(larger(start, 0), tokens);
    return {start, int32_t(smaller(larger(end, start), tokens) - start)};
  }

  // The first entry that belongs to no sequence.
  HOST_DEVICE int64_t tail() const {
    return cu_seqlens ? smaller(larger(cu_seqlens[sequences], 0), tokens) : tokens;
  }

  // Whether every boundary is in order, so that no two sequences overlap. One Team checks them all.
  template <class Team>
  HOST_DEVICE void check(Team& team, const Faults& faults) const {
    if (!cu_seqlens) return;
    for (int64_t index = team.rank(); index <= sequences; index += team.size()) {
      if (!faults.check(kBoundary, index, cu_seqlens[index], index == 0 ? 0 : tokens) || index == 0) continue;
      if (faults.check(kBoundary, index - 1, cu_seqlens[index - 1], cu_seqlens[index])) {
        faults.check(kLength, index - 1, cu_seqlens[index] - cu_seqlens[index - 1], max_length);
      }
    }
  }
};

// A stage that a single Team runs before any other reads the boundaries.
struct CheckLayout {
  Layout layout;
  Faults faults;

  template <class Team>
  HOST_DEVICE void operator()(Team& team, int32_t) const {
    if (team.rank() == 0) *faults.first = kNoFault;
    team.sync();
    layout.check(team, faults);
  }
};

// Whether CheckLayout failed. Its faults are the lowest, so the faults that other Teams record
// meanwhile do not change the answer, and all threads of a Team agree on it.
HOST_DEVICE bool layout_is_broken(const Faults& faults) {
#ifdef __CUDA_ARCH__
  const uint64_t first = *static_cast<volatile uint64_t*>(faults.first);
#else
  const uint64_t first = __atomic_load_n(faults.first, __ATOMIC_RELAXED);
#endif
  return (first >> kFaultShift) <= kLength;
}

}  // namespace mlmfast
