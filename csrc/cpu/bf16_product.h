// A matrix product of bf16 factors with fp32 sums: result = left right + bias, or that added to it.
//
// Either factor may be transposed, or be in fp32 and so be rounded. The bias and the result may have any dtype, so no
// cast needs a pass of its own. For each stretch of the depth, all threads copy the left factor's rows as words. A task
// then copies one strip of the right factor into its L2 cache as panels, and runs every few rows along it. Each element
// is summed in the order of the depth, whatever the threads.
#pragma once

#include "tasks.h"
#include "word_blocks.h"

namespace mlmfast::cpu {
namespace {

constexpr int64_t kMostSteps = 512;      // words, in a stretch
constexpr int64_t kStripColumns = 192;   // With those, a strip takes 384 KB.
constexpr int64_t kMostLeftRows = 2048;  // that are copied at a time

// One stretch of a factor, as words. Word i of n holds the numbers i and n + i of the stretch.
template <class Math>
class FactorWords {
 public:
  // The factor lies as [outer, depth] if `by_outer`, or else as [depth, outer].
  FactorWords(const Matrix& matrix, bool by_outer, Interval depth)
      : matrix_(matrix), by_outer_(by_outer), depth_(depth), steps_(ceil_div(depth.size(), 2)) {}

  // The square from this word on, with a vector for each of the outer places or for each step. Beyond them it is zeros.
  Square square(Interval outer, int64_t step, bool by_outer) const {
    const int64_t low = depth_.first + step, high = low + steps_, middle = depth_.first + steps_;
    const int64_t lows = smaller(middle - low, kLanes), highs = smaller(depth_.end - high, kLanes);
    Square result;
    if (outer.size() == kLanes && highs == kLanes) {
      const bool is_fp32 = matrix_.dtype == Dtype::kFloat32;
      result = is_fp32 ? whole_square<4>(outer.first, low, high) : whole_square<2>(outer.first, low, high);
    } else {
      for (int64_t place = 0; place < kLanes; ++place) {
        const Words low_bits = bits(outer, low, lows, place), high_bits = bits(outer, high, highs, place);
        result.vectors[place] = low_bits | high_bits << 16;
      }
    }
    return by_outer == by_outer_ ? result : transposed(result);
  }

  // Calls body(outer places, step) for each square, in the order in which the factor lies in memory.
  template <class Body>
  void for_each_square(Interval outer, const Body& body) const {
    const int64_t across = ceil_div(outer.size(), kLanes), down = ceil_div(steps_, kLanes);
    for (int64_t major = 0; major < (by_outer_ ? across : down); ++major) {
      for (int64_t minor = 0; minor < (by_outer_ ? down : across); ++minor) {
        const int64_t first = outer.first + (by_outer_ ? major : minor) * kLanes;
        body(outer.part(first, kLanes), (by_outer_ ? minor : major) * kLanes);
      }
    }
  }

  int64_t steps() const { return steps_; }

 private:
  template <int kBytes>  // of an element
  static Words bits_at(const char* address) {
    if constexpr (kBytes == 2) return widen(read<Halves>(address));
    return widen(Math::rounded(read<Floats>(address)));
  }

  template <int kBytes>
  Square whole_square(int64_t outer, int64_t low, int64_t high) const {
    const int64_t outer_bytes = by_outer_ ? matrix_.row_bytes : kBytes;
    const int64_t depth_bytes = by_outer_ ? kBytes : matrix_.row_bytes;
    const char* const start = matrix_.data + outer * outer_bytes;
    Square result;
#pragma GCC unroll 16
    for (int place = 0; place < kLanes; ++place) {
      const char* const line = start + place * matrix_.row_bytes;
      const char* const later = line + kLanes * matrix_.row_bytes;  // The rows are too many streams to be foreseen.
      prefetch_line<Cache::kSecond>(later + low * depth_bytes);
      prefetch_line<Cache::kSecond>(later + high * depth_bytes);
      const Words low_bits = bits_at<kBytes>(line + low * depth_bytes);
      result.vectors[place] = low_bits | bits_at<kBytes>(line + high * depth_bytes) << 16;
    }
    return result;
  }

  // Of one vector of a square, whose part of the depth has `count` numbers from `first` on.
  Words bits(Interval outer, int64_t first, int64_t count, int64_t place) const {
    if (count <= 0 || place >= (by_outer_ ? outer.size() : count)) return Words{};
    if (by_outer_) return bfloat16_bits(Row(matrix_, outer.first + place).load({first, int(count)}));
    return bfloat16_bits(Row(matrix_, first + place).load({outer.first, int(outer.size())}));
  }

  const Matrix matrix_;
  const bool by_outer_;
  const Interval depth_;
  const int64_t steps_;
};

// Some rows of the result, for one stretch of the depth.
template <class Math>
class Bf16Stage {
 public:
  // A line more than a row's words keeps rows from sharing the sets of the L1 cache.
  static int64_t left_stride(int64_t steps) { return (ceil_div(steps, 16) + 1) * 16; }

  // `partial` holds the sums between two stretches. Its first row is the first of `rows`.
  Bf16Stage(const Bf16Product& job, Interval rows, Interval depth, uint32_t* left_words, const Matrix& partial)
      : job_(job),
        rows_(rows),
        left_(job.left, !job.left_is_transposed, depth),
        right_(job.right, job.right_is_transposed, depth),
        left_words_(left_words),
        stride_(left_stride(left_.steps())),
        partial_(partial),
        is_first_(depth.first == 0),
        is_last_(depth.end == job.depth) {}

  void run(int threads) const {
    constexpr int64_t kCopiedRows = 64;
    for_each_task(ceil_div(rows_.size(), kCopiedRows), threads, 0, [&](int64_t task, float*) {
      copy_left(rows_.part(rows_.first + task * kCopiedRows, kCopiedRows));
    });

    // Strips are narrower where they would be too few for the threads, and then several tasks share a strip's rows.
    const int64_t blocks = ceil_div(job_.columns, kBlockColumns), groups = ceil_div(rows_.size(), Math::kRows);
    const int64_t strips = smaller(ceil_div(ceil_div(job_.columns, kStripColumns), threads) * threads, blocks);
    const int64_t shares = smaller(ceil_div(threads, strips), groups);
    for_each_task(strips * shares, threads, kStripColumns * left_.steps(), [&](int64_t task, float* scratch) {
      const int64_t strip = task / shares, share = task % shares;
      const Interval columns{blocks * strip / strips * kBlockColumns,
                             smaller(blocks * (strip + 1) / strips * kBlockColumns, job_.columns)};
      const Interval rows{rows_.first + groups * share / shares * Math::kRows,
                          smaller(rows_.first + groups * (share + 1) / shares * Math::kRows, rows_.end)};
      uint32_t* const panels = reinterpret_cast<uint32_t*>(scratch);
      copy_right(columns, panels);
      multiply(rows, columns, panels);
    });
  }

 private:
  using Block = Floats[Math::kRows][kBlockVectors];

  uint32_t* words_of(int64_t row) const { return left_words_ + (row - rows_.first) * stride_; }

  void copy_left(Interval rows) const {
    left_.for_each_square(rows, [&](Interval some, int64_t step) {
      const Square square = left_.square(some, step, true);
      for (int64_t place = 0; place < some.size(); ++place) {
        write(words_of(some.first + place) + step, square.vectors[place]);
      }
    });
  }

  void copy_right(Interval columns, uint32_t* panels) const {
    const int64_t steps = right_.steps(), span = larger(kBlockColumns, kPanelColumns);
    if (columns.size() % span != 0) {
      std::memset(panels + columns.size() / span * span * steps, 0, span * steps * sizeof(uint32_t));
    }
    right_.for_each_square(columns, [&](Interval some, int64_t step) {
      const Square square = right_.square(some, step, false);
      uint32_t* const target = panel_at(panels, some.first - columns.first, steps) + step * kPanelColumns;
      for (int64_t place = 0; place < smaller(kLanes, steps - step); ++place) {
        write(target + place * kPanelColumns, square.vectors[place]);
      }
    });
  }

  static uint32_t* panel_at(uint32_t* panels, int64_t column, int64_t steps) {
    return panels + (column - column % kPanelColumns) * steps + column % kPanelColumns;
  }

  void multiply(Interval rows, Interval columns, uint32_t* panels) const {
    const int64_t steps = left_.steps(), blocks = ceil_div(columns.size(), kBlockColumns);
    const int64_t ahead_bytes = ceil_div(Math::kRows * stride_ * int64_t(sizeof(uint32_t)), blocks * steps);
    for (int64_t row = rows.first; row < rows.end; row += Math::kRows) {
      // While a group of rows passes along the strip, the next is fetched.
      const Interval group = rows.part(row, Math::kRows);
      const char* const next = reinterpret_cast<const char*>(words_of(group.end));
      WordBlock block{words_of(row), stride_, nullptr, steps, next, ahead_bytes};
      for (int64_t column = columns.first; column < columns.end; column += kBlockColumns) {
        const Interval some = columns.part(column, kBlockColumns);
        for (int64_t own = group.first; own < group.end; ++own) target_of(own).from(column).prefetch(some.size());
        block.weights = panel_at(panels, column - columns.first, steps);
        Block sums;
        multiply_words_of<Math>(group.size(), block, sums);
        finish(sums, group, some);
        block.ahead += steps * ahead_bytes;
      }
    }
  }

  Row target_of(int64_t row) const { return is_last_ ? Row(job_.result, row) : Row(partial_, row - rows_.first); }

  // What the row's sums are added to, if anything.
  Row start_of(int64_t row) const {
    if (!is_first_) return Row(partial_, row - rows_.first);
    return job_.accumulate ? Row(job_.result, row) : Row(job_.bias, 0);
  }

  void finish(const Block& sums, Interval rows, Interval columns) const {
    for (int64_t row = rows.first; row < rows.end; ++row) {
      const Row start = start_of(row), target = target_of(row);
      const Floats* sum = sums[row - rows.first];
      for_each_span(columns.first, columns.end, [&](Span span) {
        target.store(span, start ? *sum + start.load(span) : *sum);
        ++sum;
      });
    }
  }

  const Bf16Product& job_;
  const Interval rows_;
  const FactorWords<Math> left_, right_;
  uint32_t* const left_words_;
  const int64_t stride_;
  const Matrix partial_;
  const bool is_first_, is_last_;
};

// The size of the fewest equal parts that have at most `most`, rounded up to a multiple.
constexpr int64_t even_part(int64_t whole, int64_t most, int64_t multiple) {
  return ceil_div(ceil_div(whole, ceil_div(whole, most)), multiple) * multiple;
}

template <class Math>
void multiply_in_stages(const Bf16Product& job, int threads) {
  const Interval all_rows{0, job.rows}, all_depth{0, job.depth};
  const int64_t height = even_part(job.rows, kMostLeftRows, Math::kRows);
  const int64_t stretch = even_part(job.depth, 2 * kMostSteps, 32);
  const bool has_sums_apart = job.depth > stretch && job.result.dtype != Dtype::kFloat32;
  const Buffer left_words(height * Bf16Stage<Math>::left_stride(stretch / 2));
  const Buffer sums(has_sums_apart ? height * job.columns : 0);

  for (Interval rows = all_rows.part(0, height); rows.size() > 0; rows = all_rows.part(rows.end, height)) {
    Matrix partial{job.result.data + rows.first * job.result.row_bytes, job.result.row_bytes, Dtype::kFloat32};
    if (has_sums_apart) partial = {reinterpret_cast<char*>(sums.data), job.columns * 4, Dtype::kFloat32};
    for (Interval depth = all_depth.part(0, stretch); depth.size() > 0; depth = all_depth.part(depth.end, stretch)) {
      Bf16Stage<Math>(job, rows, depth, reinterpret_cast<uint32_t*>(left_words.data), partial).run(threads);
    }
  }
}

// The depth is at least 1.
void bf16_product(const Bf16Product& job, int most_threads) {
  if (job.rows == 0 || job.columns == 0) return;
  constexpr int64_t kLeastSharedWork = 1 << 20;  // multiply-adds, which take about as long as waking a thread
  const int threads = job.rows * job.depth * job.columns < kLeastSharedWork ? 1 : most_threads;
#if defined(__AVX512F__)
  if (__builtin_cpu_supports("avx512bf16")) return multiply_in_stages<Bf16Words<true>>(job, threads);
#endif
  multiply_in_stages<Bf16Words<false>>(job, threads);
}

}  // namespace
}  // namespace mlmfast::cpu
