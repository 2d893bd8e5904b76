// A large fp32 matrix product, for the processors on which it beats torch's library.
//
// A task owns a strip of the result's columns. For each stretch of the depth it copies the right factor's block into
// the L2 cache as panels, and runs every few rows of the left factor, held in the L1 cache, along those panels. Either
// factor may be transposed. Each element is summed in the order of the depth, so nothing depends on the threads.
#pragma once

#include "tasks.h"
#include "tile_product.h"

namespace mlmfast::cpu {
namespace {

constexpr int64_t kPanelWidth = kBlockVectors * kLanes;
constexpr int64_t kStretch = 256;                        // A block of this depth
constexpr int64_t kStripWidth = 192;                     // and this width takes 192 KB.
constexpr int64_t kBandRows = 48;                        // of the left factor, copied at a time
constexpr int64_t kSlot = 8;                             // floats that hold one step of kBlockRows transposed rows
constexpr int64_t kGroupFloats = kSlot * kStretch + 16;  // of a copied band, for each kBlockRows rows

// Part of one of the caller's factors.
struct Block {
  Factor factor;  // For the right factor, the rows are the result's columns.
  int64_t rows, depth;

  const float* at(int64_t row, int64_t step) const {
    return factor.data + row * factor.row_step + step * factor.depth_step;
  }
};

// Brings a block into the L2 cache a few lines at a time, between the multiplications that come before its copy.
class Prefetcher {
 public:
  explicit Prefetcher(const Block& block) : run_(block.factor.data) {
    const bool by_rows = block.factor.depth_step == 1;
    runs_ = by_rows ? block.rows : block.depth;
    run_length_ = by_rows ? block.depth : block.rows;
    run_stride_ = by_rows ? block.factor.row_step : block.factor.depth_step;
    if (run_length_ == 0) runs_ = 0;
  }

  void advance() {
    constexpr int kLines = 12, kLineFloats = 16;
    for (int line = 0; line < kLines && runs_ > 0; ++line) {
      prefetch_line<Cache::kSecond>(run_ + smaller(offset_, run_length_ - 1));
      if (offset_ < run_length_ - 1) {
        offset_ += kLineFloats;
      } else if (--runs_ > 0) {
        run_ += run_stride_;
        offset_ = 0;
      }
    }
  }

 private:
  const float* run_;
  int64_t runs_, run_length_, run_stride_, offset_ = 0;
};

inline Tile panel_of(float* panels, int64_t column) { return {panels + column * kStretch, kPanelWidth}; }

// Each panel is [depth, kPanelWidth], with zeros from the last column to the end of its vector.
[[gnu::noinline]] void copy_panels(const Block& right, float* panels) {
  const int64_t whole_columns = right.rows / kPanelWidth * kPanelWidth;
  int64_t copied_depth = right.depth;
  if (right.factor.row_step == 1) {
    for (int64_t step = 0; step < right.depth; ++step) {
      for (int64_t column = 0; column < whole_columns; column += kPanelWidth) {
        prefetch_line(right.at(column, smaller(step + 8, right.depth - 1)));
        std::memcpy(panel_of(panels, column).row(step), right.at(column, step), kPanelWidth * sizeof(float));
      }
    }
  } else {
    copied_depth = right.depth / 4 * 4;
    for (int64_t column = 0; column < whole_columns; column += kPanelWidth) {
      const Tile source{const_cast<float*>(right.at(column, 0)), right.factor.row_step};
      transpose(source, kPanelWidth, copied_depth, panel_of(panels, column));
    }
  }
  for (int64_t column = 0; column < right.rows; column += kPanelWidth) {  // the edges
    const int64_t columns = smaller(right.rows - column, kPanelWidth);
    for (int64_t step = column < whole_columns ? copied_depth : 0; step < right.depth; ++step) {
      float* const target = panel_of(panels, column).row(step);
      store(target + whole_vectors(columns) - kLanes, Floats{});
      for (int64_t offset = 0; offset < columns; ++offset) target[offset] = *right.at(column + offset, step);
    }
  }
}

// Copies a band of the left factor, whose own strides would crowd it into a few sets of the L1 cache. Returns its first
// kBlockRows rows. Each later group of as many is kGroupFloats further on.
[[gnu::noinline]] Factor copy_band(const Block& left, float* band) {
  if (left.factor.depth_step == 1) {
    constexpr int64_t kRowStep = kStretch + 16;
    for (int64_t row = 0; row < left.rows; ++row) {
      float* const target = band + row / kBlockRows * kGroupFloats + row % kBlockRows * kRowStep;
      std::memcpy(target, left.at(row, 0), left.depth * sizeof(float));
    }
    return {band, kRowStep, 1};
  }
  for (int64_t step = 0; step < left.depth; ++step) {
    const float* const source = left.at(0, step);
    float* slot = band + step * kSlot;
    int64_t row = 0;
    for (; row + kBlockRows <= left.rows; row += kBlockRows, slot += kGroupFloats) {
      std::memcpy(slot, source + row, kBlockRows * sizeof(float));
    }
    for (; row < left.rows; ++row) *slot++ = source[row];
  }
  return {band, 1, kSlot};
}

// Up to kBlockRows rows of the result, along the whole strip.
inline void multiply_group(const Factor& left, float* panels, ProductShape shape, Tile result, Into into,
                           Prefetcher& next) {
  for (int64_t column = 0; column < shape.columns; column += kPanelWidth) {
    next.advance();
    const Tile panel = panel_of(panels, column), target = result.from(0, column);
    const int64_t columns = shape.columns - column;
    if (columns >= kPanelWidth) {
      for (int64_t row = 0; row < shape.rows; ++row) prefetch_line(target.row(row) + kPanelWidth - 1);
      multiply_block_of(shape.rows, kBlockVectors, left, panel, shape.depth, target, into);
      continue;
    }
    float sums[kBlockRows * kPanelWidth];  // The result has no room for whole vectors.
    const Tile edge{sums, kPanelWidth};
    multiply_block_of(shape.rows, ceil_div(columns, kLanes), left, panel, shape.depth, edge, Into::kOverwrite);
    for (int64_t row = 0; row < shape.rows; ++row) {
      for (int64_t offset = 0; offset < columns; ++offset) {
        target.row(row)[offset] = edge.row(row)[offset] + (into == Into::kAdd ? target.row(row)[offset] : 0);
      }
    }
  }
}

inline Block block_of(const Operand& operand, Interval rows, Interval steps) {
  const float* const start = operand.data + rows.first * operand.outer_step + steps.first * operand.depth_step;
  return {{start, operand.outer_step, operand.depth_step}, rows.size(), steps.size()};
}

inline void multiply_strip(const Product& job, Interval rows, Interval columns, float* panels, float* band_copy) {
  const Interval depth{0, job.depth};
  const int64_t stretch = ceil_div(ceil_div(job.depth, ceil_div(job.depth, kStretch)), 4) * 4;  // all about equal
  const Tile strip{job.result + columns.first, job.result_stride};

  for (Interval steps = depth.part(0, stretch); steps.size() > 0; steps = depth.part(steps.end, stretch)) {
    const Into into = job.accumulate || job.bias || steps.first > 0 ? Into::kAdd : Into::kOverwrite;
    copy_panels(block_of(job.right, columns, steps), panels);

    for (Interval band = rows.part(rows.first, kBandRows); band.size() > 0; band = rows.part(band.end, kBandRows)) {
      Factor group = copy_band(block_of(job.left, band, steps), band_copy);
      for (int64_t row = band.first; job.bias && steps.first == 0 && row < band.end; ++row) {
        std::memcpy(strip.row(row), job.bias + columns.first, columns.size() * sizeof(float));
      }
      Prefetcher next(band.end < rows.end ? block_of(job.left, rows.part(band.end, kBandRows), steps)
                                          : block_of(job.right, columns, depth.part(steps.end, stretch)));
      for (int64_t row = band.first; row < band.end; row += kBlockRows, group.data += kGroupFloats) {
        const ProductShape shape{band.part(row, kBlockRows).size(), steps.size(), columns.size()};
        multiply_group(group, panels, shape, strip.from(row), into, next);
      }
    }
  }
}

// result = left right + bias, or with `accumulate` that added to the result. The depth is at least 1.
void product(const Product& job, int threads) {
  // Where strips are too few to keep the threads busy, several tasks share each strip's bands of rows.
  const int64_t strips = ceil_div(job.columns, kStripWidth), bands = ceil_div(job.rows, kBandRows);
  const int64_t shares = smaller(bands, ceil_div(2 * threads, larger(strips, 1)));
  constexpr int64_t kPanelFloats = kStretch * kStripWidth, kBandFloats = kBandRows / kBlockRows * kGroupFloats;
  for_each_task(strips * shares, threads, kPanelFloats + kBandFloats, [&](int64_t task, float* scratch) {
    const int64_t strip = task / shares, share = task % shares;
    const Interval columns = Interval{0, job.columns}.part(strip * kStripWidth, kStripWidth);
    const Interval rows{bands * share / shares * kBandRows,
                        smaller(bands * (share + 1) / shares * kBandRows, job.rows)};
    multiply_strip(job, rows, columns, scratch, scratch + kPanelFloats);
  });
}

}  // namespace
}  // namespace mlmfast::cpu
