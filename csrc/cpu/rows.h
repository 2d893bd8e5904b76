// Moving and summing whole rows: gathers, casts, pooling, a bias's gradient and an embedding table's.
#pragma once

#include "tasks.h"

namespace mlmfast::cpu {
namespace {

// output = factor values[index] + addend in the output's dtype, with zeros where the index is -1.
void copy_rows(const CopyRows& job, int threads) {
  const int64_t width = job.shape.width;
  const float factor = job.factor;
  for_each_row(job.shape, threads, 0, [&](int64_t row, float*) {
    const int64_t source = job.index ? job.index[row] : row;
    const Row output(job.output, row);
    if (source < 0) return output.clear(width);
    const Row values(job.values, source), addend(job.addend, row);
    for_each_span(width, [&](Span span) {
      const Floats scaled = values.load(span) * factor;
      output.store(span, addend ? scaled + addend.load(span) : scaled);
    });
  });
}

void column_sum(const ColumnSum& job, int threads) {
  sum_over_rows(job.shape, 1, job.sums, threads, 0, [&](int64_t row, float* partial, float*) {
    const Row values(job.values, row);
    for_each_span(job.shape.width, [&](Span span) { add_to(partial + span.column, values.load(span)); });
  });
}

// Each run's mean, summed in fp32 in the order of its rows. An empty run gives zeros.
void segment_means(const SegmentMeans& job, int threads) {
  const int64_t width = job.shape.width;
  for_each_task(job.shape.rows, threads, whole_vectors(width), [&](int64_t run, float* sums) {
    const int64_t first = job.boundaries[run], end = job.boundaries[run + 1];
    Row(sums).clear(whole_vectors(width));
    for (int64_t row = first; row < end; ++row) {
      const Row values(job.values, row);
      for_each_span(width, [&](Span span) { add_to(sums + span.column, values.load(span)); });
    }
    const Row means(job.means, run);
    const float count = float(larger(end - first, 1));
    for_each_span(width, [&](Span span) { means.store(span, load(sums + span.column) / count); });
  });
}

// table[ids[i]] += values[i], but for the padding id. Ids repeat, so a task owns a strip of columns and not some rows:
// each element then has one writer, who adds in the order of the rows.
void add_rows(const AddRows& job, int threads) {
  constexpr int64_t kStripWidth = 64;
  for_each_task(ceil_div(job.shape.width, kStripWidth), threads, 0, [&](int64_t strip, float*) {
    const int64_t first = strip * kStripWidth;
    const int64_t end = smaller(first + kStripWidth, job.shape.width);
    for (int64_t row = 0; row < job.shape.rows; ++row) {
      if (job.ids[row] == job.padding_id) continue;
      const Row values(job.values, row), total(job.table, job.ids[row]);
      for_each_span(first, end, [&](Span span) { total.store(span, total.load(span) + values.load(span)); });
    }
  });
}

}  // namespace
}  // namespace mlmfast::cpu
