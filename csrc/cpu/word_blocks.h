// The inner loop of a product of words: a block of sums that stays in the registers for a stretch of the depth.
#pragma once

#include "tile_product.h"

namespace mlmfast::cpu {
namespace {

constexpr int64_t kBlockColumns = kBlockVectors * kLanes;

// A few rows of words, and the panels of kBlockColumns columns, for one stretch of the depth.
struct WordBlock {
  const uint32_t* values;
  int64_t values_stride;
  const uint32_t* weights;
  int64_t steps;
  const char* ahead;    // Each step brings the line here into the L2 cache,
  int64_t ahead_bytes;  // and moves on by this much.
};

template <class Math, int kRows>
[[gnu::noinline]] void multiply_words(const WordBlock& block, typename Math::Sums (*result)[kBlockVectors]) {
  typename Math::Sums sums[kRows][kBlockVectors] = {};
  const uint32_t* values = block.values;
  const uint32_t* weights = block.weights;
  const char* ahead = block.ahead;
  const int64_t panel_words = block.steps * kPanelColumns;
#pragma GCC unroll 2
  for (int64_t step = 0; step < block.steps; ++step, ++values, weights += kPanelColumns, ahead += block.ahead_bytes) {
    prefetch_line<Cache::kSecond>(ahead);
    Words factors[kBlockVectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < kBlockVectors; ++vector) {
      const int column = vector * kLanes;
      factors[vector] = read<Words>(weights + column / kPanelColumns * panel_words + column % kPanelColumns);
    }
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Words word = read<uint32_t>(values + row * block.values_stride) - Words{};
#pragma GCC unroll 4
      for (int vector = 0; vector < kBlockVectors; ++vector) {
        sums[row][vector] = Math::add_products(sums[row][vector], word, factors[vector]);
      }
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kBlockVectors; ++vector) result[row][vector] = sums[row][vector];
  }
}

// Finds the function whose number of rows, known when compiling, is `rows`.
template <class Math, int kRows = Math::kRows>
inline void multiply_words_of(int64_t rows, const WordBlock& block, typename Math::Sums (*result)[kBlockVectors]) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_words_of<Math, kRows - 1>(rows, block, result);
  }
  multiply_words<Math, kRows>(block, result);
}

}  // namespace
}  // namespace mlmfast::cpu
