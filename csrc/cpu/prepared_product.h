// A linear layer whose weight was laid out once, for inference: result = function(values weight^T + bias) + addend.
//
// A task owns a band of rows, which stays in the L2 cache, and reads the weight from its start to its end. Each element
// is summed in the order of the depth, so a row's result depends neither on the threads nor on the other rows.
#pragma once

#include "activations.h"
#include "word_blocks.h"

namespace mlmfast::cpu {
namespace {

constexpr int64_t kMostBandRows = 96;

template <class Math>
class Band {
 public:
  using Sums = typename Math::Sums;
  using Block = Sums[Math::kRows][kBlockVectors];

  static int64_t scratch_floats(const PreparedProduct& job) { return encoded_floats(job) + partial_floats(job); }

  Band(const PreparedProduct& job, int64_t first_row, int64_t rows, float* scratch)
      : job_(job), first_row_(first_row), rows_(rows), depth_(ceil_div(job.weight.depth, Math::kNumbers)) {
    partial_ = partial_floats(job) > 0 ? Tile{scratch + encoded_floats(job), partial_stride(job)}
                                       : Tile{floats(job.result, 0), job.result.row_bytes / int64_t(sizeof(float))};
    if (is_words(job)) {
      stride_ = job.values.row_bytes / int64_t(sizeof(uint32_t));
      values_ = reinterpret_cast<const uint32_t*>(job.values.data) + first_row * stride_;
    } else if constexpr (Math::kNumbers > 1) {
      uint32_t* const words = reinterpret_cast<uint32_t*>(scratch);
      stride_ = encoded_stride(job);
      values_ = words;
      for (int64_t row = 0; row < rows; ++row) {
        Row values = row_of(job.values, row);
        if (row + 1 < rows) row_of(job.values, row + 1).prefetch(job.weight.depth);
        if (job.weight.outlier_count > 0) {
          float* const outliers = scratch + (row + 1) * stride_ - job.weight.outlier_count;
          values = Row(without_outliers(floats(job.values, row), outliers, scratch + kMostBandRows * stride_));
        }
        scales_[row] = Math::encode(values, job.weight.depth, words + row * stride_);
      }
    }
  }

  void multiply(int64_t first_column, int64_t end_column) const {
    const int64_t columns = job_.weight.padded_columns, groups = ceil_div(rows_, Math::kRows);
    // The groups are about equal, because one of a row or two would wait for its own sums.
    const int64_t even_rows = rows_ / groups, larger_groups = rows_ % groups;
    for (int64_t done = 0; done < depth_; done += kStretchWords) {
      const int64_t steps = smaller(kStretchWords, depth_ - done);
      const uint32_t* const stretch = job_.weight.words + done * columns;
      for (int64_t column = first_column; column < end_column; column += kBlockColumns) {
        // While they work on these panels, the groups of rows each fetch a part of the next.
        const int64_t panel = column - column % kPanelColumns, span = larger(kBlockColumns, kPanelColumns);
        const int64_t ahead_bytes = span * int64_t(sizeof(float)) / groups;
        const int64_t last_ahead = depth_ * columns - span * steps;
        const uint32_t* const next = job_.weight.words + smaller(done * columns + (panel + span) * steps, last_ahead);
        const uint32_t* const weights = stretch + panel * steps + column % kPanelColumns;
        WordBlock block{values_ + done, stride_, weights, steps, reinterpret_cast<const char*>(next), ahead_bytes};
        for (int64_t row = 0, group = 0, rows = 0; row < rows_; row += rows, ++group) {
          rows = group < larger_groups ? even_rows + 1 : even_rows;
          prefetch_ends(row, rows, column);
          Block sums;
          multiply_words_of<Math>(rows, block, sums);
          if (done > 0) add_earlier(sums, row, rows, column);
          done + steps == depth_ ? finish(sums, row, rows, column) : keep(sums, row, rows, column);
          block.values += rows * stride_;
          block.ahead += steps * ahead_bytes;
        }
      }
    }
  }

 private:
  static constexpr bool kIsBf16 = Math::kNumbers == int(Arithmetic::kBfloat16);

  // Whether the values are multiplied where they lie.
  static bool is_words(const PreparedProduct& job) {
    const bool has_whole_words = job.weight.depth % 2 == 0 && job.values.row_bytes % 4 == 0;
    return Math::kNumbers == 1 || (job.values.dtype == Dtype::kBfloat16 && has_whole_words);
  }

  static int64_t encoded_floats(const PreparedProduct& job) {
    return is_words(job) ? 0 : kMostBandRows * encoded_stride(job) + whole_vectors(job.weight.depth);
  }

  // Between two stretches of the depth, an fp32 result's own memory holds the sums. One in bf16 needs room for them.
  static int64_t partial_floats(const PreparedProduct& job) {
    const bool is_one_stretch = job.weight.depth <= Math::kNumbers * kStretchWords;
    return is_one_stretch || job.result.dtype == Dtype::kFloat32 ? 0 : kMostBandRows * partial_stride(job);
  }

  static int64_t partial_stride(const PreparedProduct& job) { return job.weight.padded_columns + 16; }

  // A row's words, and at its end its outliers. A line more keeps rows from sharing the sets of the L1 cache.
  static int64_t encoded_stride(const PreparedProduct& job) {
    return (ceil_div(job.weight.depth, 16 * Math::kNumbers) + ceil_div(job.weight.outlier_count, 16) + 1) * 16;
  }

  // A copy of the row with zeros in the outliers' places, so that they do not set its scale.
  float* without_outliers(const float* values, float* outliers, float* copy) const {
    __builtin_memcpy(copy, values, job_.weight.depth * sizeof(float));
    for (int64_t outlier = 0; outlier < job_.weight.outlier_count; ++outlier) {
      outliers[outlier] = values[job_.weight.outliers[outlier]];
      copy[job_.weight.outliers[outlier]] = 0;
    }
    return copy;
  }

  void multiply_outliers(int64_t row, int64_t rows, int64_t column, Floats (*result)[kBlockVectors]) const {
    const int64_t steps = job_.weight.outlier_count, in_panel = column % kPanelColumns;
    const uint32_t* const weights = job_.weight.outlier_words + (column - in_panel) * steps + in_panel;
    const uint32_t* const values = values_ + (row + 1) * stride_ - steps;
    const WordBlock block{values, stride_, weights, steps, reinterpret_cast<const char*>(weights), 0};
    multiply_words_of<Fp32Words, Math::kRows>(rows, block, result);
  }

  float* floats(const Matrix& matrix, int64_t row) const {
    return reinterpret_cast<float*>(matrix.data + (first_row_ + row) * matrix.row_bytes);
  }

  Row row_of(const Matrix& matrix, int64_t row) const { return Row(matrix, first_row_ + row); }

  // Calls body(offset of the row, vector) for each vector of a block.
  template <class Body>
  static void for_each_vector(int64_t rows, const Body& body) {
    for (int64_t offset = 0; offset < rows; ++offset) {
#pragma GCC unroll 4
      for (int vector = 0; vector < kBlockVectors; ++vector) body(offset, vector);
    }
  }

  static int64_t place_of(int64_t offset, int vector) { return offset * kBlockVectors + vector; }

  // What a block will write and add, while it multiplies.
  void prefetch_ends(int64_t row, int64_t rows, int64_t column) const {
    for (int64_t offset = 0; offset < rows; ++offset) {
      row_of(job_.result, row + offset).from(column).prefetch(kBlockColumns);
      if (job_.addend.data) {
        prefetch_line(floats(job_.addend, row + offset) + smaller(column, job_.weight.columns));
      }
    }
  }

  void keep(const Block& sums, int64_t row, int64_t rows, int64_t column) const {
    const Tile partial = partial_.from(row, column);
    for_each_vector(rows, [&](int64_t at, int vector) { write(partial.row(at) + vector * kLanes, sums[at][vector]); });
  }

  void add_earlier(Block& sums, int64_t row, int64_t rows, int64_t column) const {
    const Tile partial = partial_.from(row, column);
    for_each_vector(rows, [&](int64_t at, int vector) {
      sums[at][vector] += read<Sums>(partial.row(at) + vector * kLanes);
    });
  }

  // Each stage passes over the whole block, so that its vectors overlap and no choice is made for each of them.
  void finish(const Block& sums, int64_t row, int64_t rows, int64_t column) const {
    if constexpr (kIsBf16) {
      const bool is_usual = !job_.addend.data && (!job_.activates || job_.function == Function::kGelu);
      if (is_usual && job_.result.dtype == Dtype::kBfloat16) return finish_in_bf16(sums, row, rows, column);
    }
    static_assert(Math::kRows * kBlockVectors <= kRunVectors);
    Run run;
    Floats* const values = run.x;  // by row, and then by vector
    widen(sums, row, rows, column, values);
    const float* const bias = job_.weight.bias + column;
    for_each_vector(rows, [&](int64_t at, int vector) {
      values[place_of(at, vector)] += load(bias + vector * kLanes);
    });
    if (job_.activates) {
      const int count = int(rows) * kBlockVectors;
      find_gates(run, count, job_.function);
      for (int place = 0; place < count; ++place) values[place] = run.value(place);
    }
    if (job_.addend.data) {
      const int64_t width = job_.weight.columns;
      for_each_vector(rows, [&](int64_t at, int vector) {
        values[place_of(at, vector)] +=
            load_or_zeros(Row(floats(job_.addend, row + at)), column + vector * kLanes, width);
      });
    }
    const Matrix result{job_.result.data, job_.result.row_bytes, kIsBf16 ? job_.result.dtype : Dtype::kFloat32};
    for_each_vector(rows, [&](int64_t at, int vector) {
      Row(result, first_row_ + row + at).store({column + vector * kLanes, kLanes}, values[place_of(at, vector)]);
    });
  }

  // The usual cases in bf16 are short enough for one pass.
  void finish_in_bf16(const Block& sums, int64_t row, int64_t rows, int64_t column) const {
    const float* const bias = job_.weight.bias + column;
    for (int64_t at = 0; at < rows; ++at) {
      Floats values[kBlockVectors];
      for (int vector = 0; vector < kBlockVectors; ++vector) {
        values[vector] = sums[at][vector] + load(bias + vector * kLanes);
      }
      if (job_.activates) apply_gelu_for_bf16(values);
      uint16_t* const result = reinterpret_cast<uint16_t*>(floats(job_.result, row + at)) + column;
      for (int vector = 0; vector < kBlockVectors; ++vector) {
        write(result + vector * kLanes, Math::rounded(values[vector]));
      }
    }
  }

  void widen(const Block& sums, int64_t row, int64_t rows, int64_t column, Floats* values) const {
    if constexpr (Math::kNumbers == int(Arithmetic::kInt8)) {
      const int32_t* const byte_sums = job_.weight.sums + column;
      const float* const scales = job_.weight.scales + column;
      for_each_vector(rows, [&](int64_t at, int vector) {
        const auto [scale, zero] = scales_[row + at];
        const Ints centered = sums[at][vector] - zero * read<Ints>(byte_sums + vector * kLanes);
        values[place_of(at, vector)] =
            __builtin_convertvector(centered, Floats) * (scale * load(scales + vector * kLanes));
      });
      if (job_.weight.outlier_count == 0) return;
      Floats of_outliers[Math::kRows][kBlockVectors];
      multiply_outliers(row, rows, column, of_outliers);
      for_each_vector(rows, [&](int64_t at, int vector) { values[place_of(at, vector)] += of_outliers[at][vector]; });
    } else {
      for_each_vector(rows, [&](int64_t at, int vector) { values[place_of(at, vector)] = sums[at][vector]; });
    }
  }

  const PreparedProduct& job_;
  const int64_t first_row_, rows_;
  const int64_t depth_;  // in words
  const uint32_t* values_;
  int64_t stride_;
  Tile partial_;
  RowScale scales_[kMostBandRows];
};

// Every later one is fetched while the one before it is multiplied.
inline void prefetch_first_panel(const PreparedWeight& weight, int64_t column, int numbers_in_word) {
  const int64_t steps = smaller(kStretchWords, ceil_div(weight.depth, numbers_in_word));
  const uint32_t* const panel = weight.words + (column - column % kPanelColumns) * steps;
  for (int64_t step = 0; step < steps; ++step) prefetch_line<Cache::kSecond>(panel + step * kPanelColumns);
}

// Each thread gets as many equal tasks. Where bands are too few for that, several tasks share a band's columns.
template <class Math>
void multiply_prepared(const PreparedProduct& job, int threads) {
  const int64_t fewest_bands = ceil_div(job.rows, kMostBandRows);
  const int64_t shares = larger(threads / fewest_bands, 1), bands_at_once = larger(threads / shares, 1);
  const int64_t bands = ceil_div(fewest_bands, bands_at_once) * bands_at_once;
  const int64_t groups = ceil_div(job.rows, Math::kRows);
  const int64_t blocks = job.weight.padded_columns / kBlockColumns;
  for_each_task(bands * shares, threads, Band<Math>::scratch_floats(job), [&](int64_t task, float* scratch) {
    const int64_t band = task / shares, share = task % shares;
    const int64_t first_row = groups * band / bands * Math::kRows;
    const int64_t end_row = smaller(groups * (band + 1) / bands * Math::kRows, job.rows);
    const int64_t first_column = blocks * share / shares * kBlockColumns;
    const int64_t end_column = blocks * (share + 1) / shares * kBlockColumns;
    if (first_row >= end_row || first_column == end_column) return;
    prefetch_first_panel(job.weight, first_column, Math::kNumbers);
    Band<Math>(job, first_row, end_row - first_row, scratch).multiply(first_column, end_column);
  });
}

void prepared_product(const PreparedProduct& job, int threads) {
  if (job.rows == 0) return;
  const Arithmetic arithmetic = job.weight.arithmetic;
#if defined(__AVX512F__)
  if (job.may_use_dot && arithmetic == Arithmetic::kBfloat16 && __builtin_cpu_supports("avx512bf16")) {
    return multiply_prepared<Bf16Words<true>>(job, threads);
  }
  if (job.may_use_dot && arithmetic == Arithmetic::kInt8 && __builtin_cpu_supports("avx512vnni")) {
    return multiply_prepared<Int8Words<true>>(job, threads);
  }
#endif
  if (arithmetic == Arithmetic::kBfloat16) return multiply_prepared<Bf16Words<false>>(job, threads);
  if (arithmetic == Arithmetic::kInt8) return multiply_prepared<Int8Words<false>>(job, threads);
  multiply_prepared<Fp32Words>(job, threads);
}

}  // namespace
}  // namespace mlmfast::cpu
