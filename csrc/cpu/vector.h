// The vector type that every kernel is written over, and its arithmetic.
//
// These are GCC's and Clang's vector extensions, with no intrinsics, so the instruction sets differ only in the
// number of lanes. Everything is in an unnamed namespace, which keeps each build's code apart from the others'.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

namespace mlmfast::cpu {
namespace {

constexpr int kLanes = MLMFAST_LANES;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // also what a comparison gives

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.4426950408889634f;
// A running maximum starts here and not at -inf, so that a row with nothing in it never computes inf - inf.
constexpr float kLowest = -1e30f;

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t numerator, int64_t denominator) {
  return (numerator + denominator - 1) / denominator;
}
constexpr int64_t whole_vectors(int64_t floats) { return ceil_div(floats, kLanes) * kLanes; }

template <class Value>
inline Value read(const void* address) {
  Value value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class Value>
inline void write(void* address, Value value) {
  std::memcpy(address, &value, sizeof value);
}

enum class Cache { kSecond = 2, kFirst = 3 };

// GCC takes a function that only prefetches for one without effect, and drops its calls. The assembly is an effect.
template <Cache kCache = Cache::kFirst>
inline void prefetch_line(const void* address) {
  __builtin_prefetch(address, 0, int(kCache));
  asm volatile("");
}

// Scratch memory is padded to whole vectors, so these need no count.
inline Floats load(const float* address) { return read<Floats>(address); }
inline void store(float* address, Floats values) { write(address, values); }
inline void add_to(float* address, Floats values) { store(address, load(address) + values); }

inline Floats broadcast(float value) { return value - Floats{}; }  // Unlike + 0, subtracting 0 compiles to nothing.

inline Ints lane_numbers() {
  constexpr int32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kNumbers);
}

// A NaN in `values` is passed over.
inline Floats maximum(Floats values, Floats so_far) { return values > so_far ? values : so_far; }
inline Floats absolute(Floats values) { return Floats(Words(values) & 0x7FFFFFFFu); }

inline float sum_of_lanes(Floats values) {
  float lanes[kLanes];
  store(lanes, values);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

inline float greatest_lane(Floats values) {
  float greatest = values[0];
  for (int lane = 1; lane < kLanes; ++lane) greatest = values[lane] > greatest ? values[lane] : greatest;
  return greatest;
}

// 2^x for x up to 127, within 2e-7, relative. It is exactly 1 at 0, and NaN stays NaN. Below -100 it is 0, which keeps
// subnormal numbers, and the hundred cycles that some processors take for each, out of the products that follow.
inline Floats exp2(Floats x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves round(x) + 127 in the lowest bits.
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats power = fraction * 0.00132647272f + 0.00967151281f;  // a minimax fit on -0.5 to 0.5
  power = power * fraction + 0.0555073374f;
  power = power * fraction + 0.240222421f;
  power = power * fraction + 0.693146978f;
  power = power * fraction + 1.0f;
  return x < -100.0f ? Floats{} : power * Floats(Words(rounded) << 23);
}

// The first halves of two vectors, or their second halves, with their lanes in turn.
template <int kHalf, int... kLane>
inline Words interleaved(Words a, Words b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kLane % 2 * kLanes + kHalf * kLanes / 2 + kLane / 2)...);
#else
  return __builtin_shuffle(a, b, Words{(kLane % 2 * kLanes + kHalf * kLanes / 2 + kLane / 2)...});
#endif
}

struct Square {
  Words vectors[kLanes];
};

// Each round is a perfect shuffle, which turns the bits of an element's place by one.
inline Square transposed(Square square) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
#pragma GCC unroll 4
  for (int turned = 1; turned < kLanes; turned *= 2) {
    const Square before = square;
#pragma GCC unroll 8
    for (int pair = 0; pair < kLanes / 2; ++pair) {
      const Words a = before.vectors[pair], b = before.vectors[pair + kLanes / 2];
      square.vectors[2 * pair] = interleaved<0>(a, b, kEachLane);
      square.vectors[2 * pair + 1] = interleaved<1>(a, b, kEachLane);
    }
  }
  return square;
}

// One vector's worth of a row: `count` columns from `column` on.
struct Span {
  int64_t column;
  int count;

  Floats only(Floats values, float elsewhere = 0) const {
    return count == kLanes ? values : lane_numbers() < count ? values : broadcast(elsewhere);
  }
};

// Once inlined, the count is a constant in every call but the last.
template <class Body>
inline void for_each_span(int64_t first, int64_t end, const Body& body) {
  int64_t column = first;
  for (; column + kLanes <= end; column += kLanes) body(Span{column, kLanes});
  if (column < end) body(Span{column, int(end - column)});
}

template <class Body>
inline void for_each_span(int64_t width, const Body& body) {
  for_each_span(0, width, body);
}

// The sum of all lanes of term(span). Four sums grow side by side, since each addition waits for the one before.
template <class Term>
inline float sum_over_spans(int64_t width, const Term& term) {
  constexpr int kSums = 4;
  Floats sums[kSums] = {};
  int64_t column = 0;
  for (; column + kSums * kLanes <= width; column += kSums * kLanes) {
#pragma GCC unroll 4
    for (int sum = 0; sum < kSums; ++sum) sums[sum] += term(Span{column + sum * kLanes, kLanes});
  }
  for_each_span(column, width, [&](Span span) { sums[0] += term(span); });
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

}  // namespace
}  // namespace mlmfast::cpu
