// Small products with fp32 sums, on tiles that are already in the caches. The factors are fp32, or words of bf16.
#pragma once

#include "word_products.h"

namespace mlmfast::cpu {
namespace {

// A block of sums that fills the registers: 12 of 16, or with AVX-512 24 of 32.
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = kLanes == 16 ? 4 : 2;

// Scratch memory whose rows are whole vectors.
struct Tile {
  float* data;
  int64_t stride;

  float* row(int64_t index) const { return data + index * stride; }
  Tile from(int64_t first_row, int64_t first_column = 0) const { return {row(first_row) + first_column, stride}; }
};

// A left factor is read one element at a time and broadcast, so transposing it costs nothing.
struct Factor {
  const float* data;
  int64_t row_step, depth_step;
};

inline Factor plain(Tile tile) { return {tile.data, tile.stride, 1}; }
inline Factor transposed(Tile tile) { return {tile.data, 1, tile.stride}; }

struct ProductShape {
  int64_t rows, depth, columns;
};

enum class Into { kOverwrite, kAdd };

// Only bf16 takes a scale, which could not be folded into one of its factors without rounding that again.
template <class Math, int kRows, int kVectors>
[[gnu::noinline]] void multiply_block(const Factor& left, const Tile& right, int64_t depth, const Tile& result,
                                      Into into, float scale = 1) {
  Floats sums[kRows][kVectors] = {};
  const float* left_column = left.data;
  const float* right_row = right.data;
#pragma GCC unroll 4
  for (int64_t step = 0; step < depth; ++step, left_column += left.depth_step, right_row += right.stride) {
    Words factors[kVectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) factors[vector] = read<Words>(right_row + vector * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Words word = read<uint32_t>(left_column + row * left.row_step) - Words{};
#pragma GCC unroll 4
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] = Math::add_products(sums[row][vector], word, factors[vector]);
      }
    }
  }
  const Tile target = result;  // A store could change `result`, for all that the compiler knows.
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      float* const place = target.row(row) + vector * kLanes;
      const Floats sum = Math::kNumbers == 1 ? sums[row][vector] : sums[row][vector] * scale;
      store(place, into == Into::kAdd ? load(place) + sum : sum);
    }
  }
}

// Finds the block whose sizes, known when compiling, are `rows` and `vectors`.
template <class Math = Fp32Words, int kRows = kBlockRows, int kVectors = kBlockVectors, class... Arguments>
inline void multiply_block_of(int64_t rows, int64_t vectors, const Arguments&... arguments) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_block_of<Math, kRows, kVectors - 1>(rows, vectors, arguments...);
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_block_of<Math, kRows - 1, kVectors>(rows, vectors, arguments...);
  }
  multiply_block<Math, kRows, kVectors>(arguments...);
}

// result = left right, or that added to it. The columns are rounded up to whole vectors.
template <class Math = Fp32Words>
[[gnu::noinline]] void multiply(Factor left, Tile right, ProductShape shape, Tile result, Into into, float scale = 1) {
  for (int64_t column = 0; column < shape.columns; column += kBlockVectors * kLanes) {
    const int64_t vectors = smaller(kBlockVectors, ceil_div(shape.columns - column, kLanes));
    for (int64_t row = 0, rows = 0; row < shape.rows; row += rows) {
      // A last block of one or two rows would wait for its own sums, so seven or eight rows are split evenly.
      const int64_t remaining = shape.rows - row;
      rows = remaining == 7 || remaining == 8 ? 4 : smaller(kBlockRows, remaining);
      const Factor left_rows{left.data + row * left.row_step, left.row_step, left.depth_step};
      const Tile target = result.from(row, column);
      multiply_block_of<Math>(rows, vectors, left_rows, right.from(0, column), shape.depth, target, into, scale);
    }
  }
}

// target = source^T, in squares of four. Both tiles have room for `rows` and `columns` rounded up to that.
inline void transpose(Tile source, int64_t rows, int64_t columns, Tile target) {
  using Four = float __attribute__((vector_size(16)));
  for (int64_t row = 0; row < rows; row += 4) {
    for (int64_t column = 0; column < columns; column += 4) {
      const Four a = read<Four>(source.row(row) + column), b = read<Four>(source.row(row + 1) + column);
      const Four c = read<Four>(source.row(row + 2) + column), d = read<Four>(source.row(row + 3) + column);
      const Four ab_low{a[0], b[0], a[1], b[1]}, ab_high{a[2], b[2], a[3], b[3]};
      const Four cd_low{c[0], d[0], c[1], d[1]}, cd_high{c[2], d[2], c[3], d[3]};
      write(target.row(column) + row, Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
      write(target.row(column + 1) + row, Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
      write(target.row(column + 2) + row, Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
      write(target.row(column + 3) + row, Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
    }
  }
}

}  // namespace
}  // namespace mlmfast::cpu
